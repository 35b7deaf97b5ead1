"""The gradients of `fused_experts`, alone and under PyTorch's other machinery."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moekit
from plain_torch import GATED, PLAIN, assert_rows_close, plain_experts, random_layer
from plain_training import GRADIENT_LIMITS, assert_gradients_close, gradients_of, leaves, plain_adapted

pytestmark = pytest.mark.usefixtures("one_thread")


def biased_layer(device, dtype=torch.float32, gated=True, **sizes):
    layer = random_layer(device, dtype, gated=gated, **sizes)
    return layer._asdict() | {
        "b_gate_up": torch.randn(layer.w_gate_up.shape[:2]).to(layer.x) / 2,
        "b_down": torch.randn(layer.w_down.shape[:2]).to(layer.x) / 2,
        "addend": torch.randn_like(layer.x),
    }


def random_lora(weight, rank, like):
    experts, outputs, inputs = weight.shape
    a = torch.randn(experts, rank, inputs).to(like) / inputs**0.5
    b = torch.randn(experts, outputs, rank).to(like) / rank**0.5
    return moekit.Lora(a.requires_grad_(), b.requires_grad_(), 0.5)


def with_adapters(arguments, ranks=(4, 8)):
    """Returns the keywords, and their factors by name."""
    adapters = {
        f"{name}_lora": random_lora(arguments[f"w_{name}"], rank, arguments["x"])
        for name, rank in zip(("gate_up", "down"), ranks, strict=True)
        if rank
    }
    return adapters, {
        f"{name}.{part}": getattr(lora, part) for name, lora in adapters.items() for part in "ab"
    }


def check(y, expected_y, wanted, loss=lambda y: y):
    assert_rows_close(y, expected_y)
    assert_gradients_close(
        gradients_of(loss(y), wanted), gradients_of(loss(expected_y), wanted), GRADIENT_LIMITS[y.dtype]
    )


@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_every_activation_has_autograds_gradients(activation, device):
    arguments = biased_layer(device, gated=activation in GATED)
    wanted = leaves(arguments)
    y = moekit.fused_experts(**arguments, activation=activation)
    check(y, plain_experts(**arguments, activation=activation), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["default", "transposed", "interleaved", "both", "pair"])
def test_every_layout_and_type(layout, dtype, device):
    arguments = biased_layer(device, dtype, tokens=40)
    adapters, factors = with_adapters(arguments)
    wanted = leaves(arguments) | factors
    stored = arguments | adapters
    if layout in ("interleaved", "both"):
        order = torch.arange(64).view(2, 32).T.flatten()
        lora = adapters["gate_up_lora"]
        stored |= {name: arguments[name][:, order] for name in ("w_gate_up", "b_gate_up")}
        stored |= {"gate_up_lora": lora._replace(b=lora.b[:, order]), "interleaved": True}
    if layout in ("transposed", "both"):
        stored |= {name: stored[name].mT.contiguous() for name in ("w_gate_up", "w_down")} | {
            "transposed": True
        }
    if layout == "pair":
        stored |= {name: arguments[name].chunk(2, 1) for name in ("w_gate_up", "b_gate_up")}
    check(moekit.fused_experts(**stored), plain_adapted(**arguments, **adapters), wanted)


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_a_shard_with_dead_slots_and_idle_experts(weight_on_input, device):
    arguments = biased_layer(device, tokens=4, top_k=3)
    arguments["topk_ids"] = torch.tensor([[10, 16, -1], [12, 12, 20], [3, 3, 3], [15, 10, 13]], device=device)
    options = {"first_expert": 10, "identity_ids": range(20, 22), "weight_on_input": weight_on_input}
    wanted = leaves(arguments)
    check(moekit.fused_experts(**arguments, **options), plain_experts(**arguments, **options), wanted)
    gradients = gradients_of(moekit.fused_experts(**arguments, **options), wanted)
    assert not gradients["topk_weights"][2].any()
    assert not any(gradients[name][[1, 4]].any() for name in ("w_gate_up", "w_down", "b_gate_up", "b_down"))


def test_no_tokens_give_gradients_of_zero(device):
    arguments = biased_layer(device, torch.bfloat16, tokens=0)
    wanted = leaves(arguments)
    gradients = gradients_of(moekit.fused_experts(**arguments), wanted)
    assert all(gradients[name].shape == wanted[name].shape and not gradients[name].any() for name in wanted)


@pytest.mark.parametrize(
    "name", ["x", "w_gate_up", "w_down", "topk_weights", "addend", "b_gate_up", "b_down"]
)
def test_each_gradient_alone(name, device):
    arguments = biased_layer(device)
    wanted = {name: arguments[name].requires_grad_()}
    check(moekit.fused_experts(**arguments), plain_experts(**arguments), wanted)


@pytest.mark.parametrize("summed", [None, 0], ids=["all dimensions", "the first"])
@pytest.mark.parametrize(("leading", "chunk_tokens"), [((3, 4), 5), ((12,), None)])
def test_leading_dimensions_chunks_and_an_expanded_upstream(leading, chunk_tokens, summed, device):
    arguments = biased_layer(device, tokens=12)
    wanted = leaves(arguments)
    shaped = {
        name: arguments[name].view(*leading, -1) for name in ("x", "topk_ids", "topk_weights", "addend")
    }
    y = moekit.fused_experts(**arguments | shaped, chunk_tokens=chunk_tokens)
    # A sum may cancel to nearly nothing, so it only serves to expand the upstream gradient.
    check(y, plain_experts(**arguments).view(*leading, -1), wanted, loss=lambda y: y.sum(summed))


@pytest.mark.parametrize("tokens", [3, 300])
def test_training_gives_the_bits_of_inference_and_the_same_gradients_twice(tokens, device):
    arguments = biased_layer(device, torch.bfloat16, tokens=tokens)
    expected = moekit.fused_experts(**arguments)
    kernel = moekit.last_kernel()
    wanted = leaves(arguments)
    y = moekit.fused_experts(**arguments)
    assert torch.equal(y, expected)
    assert moekit.last_kernel() == kernel
    first, second = gradients_of(y, wanted), gradients_of(moekit.fused_experts(**arguments), wanted)
    assert all(torch.equal(first[name], second[name]) for name in wanted)


def bytes_saved(arguments):
    """Beyond the call's own arguments."""
    own = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        moekit.fused_experts(**arguments)
    return sum(t.untyped_storage().nbytes() for t in saved if t.untyped_storage().data_ptr() not in own)


def test_only_the_first_product_is_saved(device):
    arguments = biased_layer(device, torch.bfloat16, tokens=50, top_k=4, hidden=256, inter=32)
    assert bytes_saved(arguments) == 0
    leaves(arguments)
    assert bytes_saved(arguments) == 50 * 4 * 2 * 32 * 2
    with torch.no_grad():
        assert bytes_saved(arguments) == 0


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls[operator.name()] = arguments
        return operator(*arguments, **keywords or {})


def test_frozen_weights_get_no_gradient_computed():
    layer = random_layer()
    with OperatorCalls() as seen:
        moekit.fused_experts(layer.x.requires_grad_(), *layer[1:]).sum().backward()
    assert seen.calls["moekit::experts_backward"][2] == [True] + [False] * 11


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("ranks", [(0, 0), (4, 8)])
def test_frozen_quantised_experts(format, ranks, device):
    arguments = biased_layer(device, torch.bfloat16, tokens=40, hidden=256, inter=128)
    (gate, up), down = moekit.quantize((arguments["w_gate_up"], arguments["w_down"]), format)
    twin = {"w_gate_up": torch.cat((gate.dequantize(), up.dequantize()), 1), "w_down": down.dequantize()}
    adapters, factors = with_adapters(arguments, ranks)
    arguments |= {"w_gate_up": (gate, up), "w_down": down}
    wanted = leaves(arguments) | factors
    y = moekit.fused_experts(**arguments, **adapters)
    assert format in moekit.last_kernel()
    check(y, plain_adapted(**arguments | twin, **adapters), wanted)


def test_a_layer_that_cannot_be_trained_still_runs():
    x, w_gate_up, w_down, *routing = random_layer(hidden=128, inter=128)
    weights = moekit.quantize((w_gate_up, w_down), "int4")
    transform = moekit.InputTransform(order=torch.randperm(128))
    expected = moekit.fused_experts(x, *weights, *routing, gate_up_input=transform)
    y = moekit.fused_experts(x.requires_grad_(), *weights, *routing, gate_up_input=transform)
    assert torch.equal(y, expected)
    with pytest.raises(NotImplementedError, match="no gradients through an input order"):
        y.sum().backward()


@pytest.mark.parametrize("ranks", [(2, 0), (0, 5)])
def test_adapters_are_served_with_the_bits_of_training(ranks, device):
    arguments = biased_layer(device, torch.bfloat16)
    adapters, _ = with_adapters(arguments, ranks)
    with torch.no_grad():
        y = moekit.fused_experts(**arguments, **adapters)
    assert_rows_close(y, plain_adapted(**arguments, **adapters))
    assert torch.equal(y, moekit.fused_experts(**arguments, **adapters))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ((torch.ones(6, 2, 32), torch.ones(6, 64, 2)), "down_lora must be a moekit.Lora"),
        (moekit.Lora(torch.ones(6, 2, 64), torch.ones(6, 64, 2)), r"down_lora.a must be \[6, rank, 32\]"),
        (moekit.Lora(torch.ones(6, 2, 32), torch.ones(6, 2, 64)), r"down_lora.b must be \[6, 64, 2\]"),
        (moekit.Lora(torch.ones(6, 0, 32), torch.ones(6, 64, 0)), "from 1 to 512, got 0"),
        (moekit.Lora(torch.ones(6, 2, 32), torch.ones(6, 64, 2), float("nan")), "must be finite"),
    ],
)
def test_bad_adapters_are_refused(lora, message):
    with pytest.raises(ValueError, match=message):
        moekit.fused_experts(*random_layer(), down_lora=lora)


@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16])
def test_autocast_trains_fp32_weights(x_type, device):
    arguments = biased_layer(device, tokens=40)
    arguments["x"] = arguments["x"].to(x_type)
    wanted = leaves(arguments)
    with torch.autocast(device, torch.bfloat16):
        y = moekit.fused_experts(**arguments)
        assert moekit.explain(**arguments).layer.endswith("bf16" if device == "cuda" else "fp32")
    assert y.dtype == x_type
    gradients = gradients_of(y, wanted)
    assert gradients["w_down"].dtype == torch.float32
    assert_gradients_close(
        gradients, gradients_of(plain_experts(**arguments), wanted), GRADIENT_LIMITS[torch.bfloat16]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(reentrant, device):
    moe = moekit.MoE(8, 2, 64, 32, shared_inter=16, device=device, dtype=torch.bfloat16)
    x = torch.randn(20, 64).to(device, torch.bfloat16).requires_grad_()
    results = []
    for run in (moe, lambda x: checkpoint(moe, x, use_reentrant=reentrant)):
        moe.zero_grad()
        run(x).square().sum().backward()
        results.append([weight.grad for weight in moe.parameters()])
    assert all(map(torch.equal, *results))


def test_a_block_with_adapters_trains_compiled_for_any_length(device):
    moe = moekit.MoE(8, 2, 64, 32, identity_experts=2, shared_inter=48, shared_gated=True, device=device)
    moekit.add_lora(moe, 4, 6, freeze=False)
    wanted = dict(moe.named_parameters())
    for weight in wanted.values():
        weight.data.normal_(0, 0.1)

    def loss(x, mask):
        y, routing = moe(x, token_mask=mask, return_routing=True)
        balance = moekit.load_balancing_loss(routing.logits, routing.topk_ids, mask)
        return y.square().sum() + balance + moekit.router_z_loss(routing.logits, mask)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 11):
            x, mask = torch.randn(3, tokens, 64).to(device), torch.rand(3, tokens).to(device) > 0.2
            expected = gradients_of(loss(x, mask), wanted)
            assert_gradients_close(gradients_of(compiled(x, mask), wanted), expected, 1e-5)


def test_inductor_compiles_both_passes():
    arguments = biased_layer("cpu")
    wanted = leaves(arguments)
    check(
        torch.compile(moekit.fused_experts, fullgraph=True)(**arguments), plain_experts(**arguments), wanted
    )


def test_the_operators_pass_opcheck(device):
    arguments = biased_layer(device, torch.bfloat16)
    adapters, _ = with_adapters(arguments)
    leaves(arguments)
    with OperatorCalls() as seen:
        moekit.fused_experts(**arguments, **adapters).sum().backward()
    torch.library.opcheck(torch.ops.moekit.experts_forward, seen.calls["moekit::experts_forward"])
    frozen = [a.detach() if torch.is_tensor(a) else a for a in seen.calls["moekit::experts_backward"]]
    torch.library.opcheck(torch.ops.moekit.experts_backward, tuple(frozen))
    torch.library.opcheck(torch.ops.moekit.fused_experts, (*list(arguments.values())[:5], "swiglu"))


def test_a_program_traced_without_gradients_gets_them():
    layer = random_layer()
    traced = make_fx(lambda *tensors: moekit.fused_experts(*tensors))(*layer)
    wanted = leaves(layer._asdict())
    check(traced(*layer), plain_experts(*layer), wanted)


def test_second_derivatives_raise():
    x, *others = random_layer()
    (gradient,) = torch.autograd.grad(
        moekit.fused_experts(x.requires_grad_(), *others).sum(), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        gradient.square().sum().backward()


def test_weights_changed_before_the_backward_pass_raise():
    layer = random_layer()
    y = moekit.fused_experts(layer.x.requires_grad_(), *layer[1:])
    layer.w_down.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_training_step_replays_in_a_graph():
    arguments = biased_layer("cuda", torch.bfloat16, tokens=40)
    adapters, factors = with_adapters(arguments)
    wanted = list((leaves(arguments) | factors).values())

    def step():
        y = moekit.fused_experts(**arguments, **adapters)
        return torch.autograd.grad(y, wanted, y.detach())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    arguments["topk_ids"].random_(6)
    graph.replay()
    assert all(map(torch.equal, captured, step()))
