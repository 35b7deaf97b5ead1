"""With `batch_invariant`, a token's bits do not depend on the rest of the batch."""

import pytest
import torch

import moekit
from plain_torch import GATED, PLAIN, assert_rows_close, plain_experts, random_layer
from tiny_models import count_layers, moe_block, tiny_model

TOKENS = 4096
# On both sides of each count at which the plan changes its tactic or its sort.
COUNTS = (1, 2, 3, 8, 16, 17, 33, 64, 129, 257, 600, 1500, 4095)
SCHEMES = [
    (format, input_format)
    for format in ("fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
    for input_format in moekit._core.input_formats(format)
]


def layer_for(device, dtype, **options):
    """Each sum spans several of a kernel's stages, and ends within one."""
    hidden, inter = (1184, 544) if device == "cuda" else (160, 32)
    return random_layer(device, dtype, TOKENS, 16, 2, hidden, inter, **options)


def assert_invariant(run, device):
    """`run(rows)` gives the output for those of the tokens, in a batch of their own."""
    whole = run(torch.arange(TOKENS, device=device))
    assert whole.isfinite().all()
    for count in COUNTS:
        rows = torch.randperm(TOKENS)[:count].to(device)
        assert torch.equal(run(rows), whole[rows]), f"{count} tokens, {moekit.last_kernel()}"
    return whole


def assert_experts_invariant(layer, *arguments, **options):
    x, w_gate_up, w_down, ids, weights = layer

    def run(rows, function=moekit.fused_experts, **more):
        tensors = (x[rows], w_gate_up, w_down, ids[rows], weights[rows])
        return function(*tensors, *arguments, **options, **more, batch_invariant=True)

    whole = assert_invariant(run, x.device)
    assert torch.equal(run(slice(100), chunk_tokens=7), whole[:100])
    if x.is_cuda:
        # A tuning table may name any of the back end's tactics, for any count.
        explanation = run(slice(None), moekit.explain)
        backend = explanation.kernel.partition(".")[0]
        for tactic, refusal in explanation.tactics.items():
            for count in (5, 300) if tactic.startswith(f"{backend}.") and refusal is None else ():
                rows = slice(count)
                forced = {**options, "tactic": tactic, "batch_invariant": True}
                y = moekit.fused_experts(
                    x[rows], w_gate_up, w_down, ids[rows], weights[rows], *arguments, **forced
                )
                assert torch.equal(y, whole[rows]), f"{tactic}, {count} tokens"
    return whole


@pytest.fixture(
    params=[
        ("cpu", None),
        *(pytest.param(("cuda", tactic), marks=pytest.mark.gpu) for tactic in (None, "sm80")),
    ],
    ids=str,
)
def place(request):
    """A device, and a back end to keep to."""
    return request.param


def test_adapters(place):
    device, tactic = place
    x, w_gate_up, w_down, ids, weights = layer_for(device, torch.bfloat16)
    options = {"tactic": tactic, "batch_invariant": True}
    for name, weight in (("gate_up_lora", w_gate_up), ("down_lora", w_down)):
        experts, outputs, inputs = weight.shape
        a, b = torch.randn(experts, 12, inputs) / inputs**0.5, torch.randn(experts, outputs, 12)
        options[name] = moekit.Lora(a.to(x), b.to(x), 0.25)
    assert_invariant(
        lambda rows: moekit.fused_experts(x[rows], w_gate_up, w_down, ids[rows], weights[rows], **options),
        device,
    )


@pytest.mark.parametrize("activation", GATED | PLAIN)
def test_every_activation(place, activation):
    device, tactic = place
    layer = layer_for(device, torch.bfloat16, gated=activation in GATED)
    biases = {
        "b_gate_up": torch.randn(layer.w_gate_up.shape[:2]).to(layer.x),
        "b_down": torch.randn(layer.w_down.shape[:2]).to(layer.x),
    }
    whole = assert_experts_invariant(layer, activation, **biases, tactic=tactic)
    x, w_gate_up, w_down, ids, weights = layer
    assert_rows_close(
        whole[:4], plain_experts(x[:4], w_gate_up, w_down, ids[:4], weights[:4], activation, **biases)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("option", ["transposed", "interleaved", "weight_on_input"])
def test_types_and_layouts(device, dtype, option):
    layer = layer_for(device, dtype)
    if option == "transposed":
        layer = layer._replace(w_gate_up=layer.w_gate_up.mT.contiguous(), w_down=layer.w_down.mT.contiguous())
    assert_experts_invariant(layer, **{option: True})


@pytest.mark.parametrize(("format", "input_format"), SCHEMES)
def test_every_format(place, format, input_format):
    device, tactic = place
    for dtype, biased in ((torch.bfloat16, False), (torch.float16, True)):
        layer = layer_for(device, dtype)
        options = {"input_format": input_format, "tactic": tactic}
        if biased:
            options["b_gate_up"] = torch.randn(layer.w_gate_up.shape[:2]).to(layer.x)
            options["b_down"] = torch.randn(layer.w_down.shape[:2]).to(layer.x)
        if input_format in ("fp8_static", "nvfp4"):
            options["gate_up_input"] = options["down_input"] = moekit.InputTransform(
                scale=0.02, device=device
            )
        w_gate_up, w_down = moekit.quantize(layer[1:3], format)
        assert_experts_invariant(layer._replace(w_gate_up=w_gate_up, w_down=w_down), **options)


def test_adapters_at_any_count(device):
    x, w_gate_up, w_down, ids, weights = layer_for(device, torch.bfloat16)
    experts, outputs, inputs = w_gate_up.shape
    lora = moekit.Lora(torch.randn(experts, 4, inputs).to(x) / inputs, torch.randn(experts, outputs, 4).to(x))

    def run(count):
        tensors = (x[:count], w_gate_up, w_down, ids[:count], weights[:count])
        return moekit.fused_experts(*tensors, gate_up_lora=lora, batch_invariant=True)

    assert torch.equal(run(1), run(300)[:1])


@pytest.mark.gpu
def test_an_x_that_needs_another_kernel_is_refused():
    x, *others = random_layer("cuda", torch.bfloat16)
    misaligned = torch.nn.functional.pad(x, (1, 0))[:, 1:]
    assert_rows_close(moekit.fused_experts(misaligned, *others), plain_experts(x, *others))
    with pytest.raises(NotImplementedError, match=r"aligned to 16 bytes.*batch_invariant"):
        moekit.fused_experts(misaligned, *others, batch_invariant=True)


BLOCKS = {
    "plain": {},
    "shared": {"shared_inter": 48, "shared_gated": True, "router_bias": True, "identity_experts": 1},
    "latent": {
        "latent": 32,
        "latent_norm_eps": 1e-3,
        "routing": "deepseek_v3",
        "groups": 4,
        "kept_groups": 2,
    },
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_whole_block(device, dtype, name):
    block = moekit.MoE(16, 2, 520, 32, **BLOCKS[name], batch_invariant=True, device=device, dtype=dtype)
    x = torch.randn(TOKENS, 520).to(device, dtype)
    with torch.no_grad():
        whole = assert_invariant(lambda rows: block(x[rows]), device)
    # A trainer must see the bits that the sampler saw.
    assert torch.equal(block(x[:6].view(2, 3, -1)).flatten(0, 1), whole[:6])
    block.batch_invariant = False
    assert_rows_close(whole[:6], block(x[:6]))


@pytest.mark.parametrize("name", ["mixtral", "llama4"])
def test_patch_turns_it_on_and_off(name, monkeypatch):
    model = tiny_model(name)
    modes = []
    run = moekit._transformers.weights.fused_experts

    def recording(*arguments, batch_invariant, **options):
        modes.append(batch_invariant)
        return run(*arguments, batch_invariant=batch_invariant, **options)

    monkeypatch.setattr(moekit._transformers.weights, "fused_experts", recording)
    layers = count_layers(model)
    for wanted, changed in ((True, layers), (None, 0), (True, 0), (False, layers)):
        assert moekit.patch(model, batch_invariant=wanted) == changed
        moe_block(model, name)(torch.randn(1, 3, 64))
    assert modes == [True, True, True, False]
