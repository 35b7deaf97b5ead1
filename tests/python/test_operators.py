"""The functions as PyTorch sees them: autograd, fake tensors and torch.compile."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import moekit
from plain_torch import assert_rows_close, plain_experts, random_layer


def test_layers_after_frozen_experts_still_train():
    head = torch.nn.Linear(64, 1)
    y = moekit.fused_experts(*random_layer())
    head(y).sum().backward()
    torch.testing.assert_close(head.weight.grad[0], y.sum(0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises():
    x, *others = random_layer()
    with pytest.raises(NotImplementedError, match="in reverse mode"):
        torch.func.jvp(lambda value: moekit.fused_experts(value, *others), (x,), (x,))


def test_operators_keep_the_library_rules(device):
    """Those of training are in test_gradients.py."""
    operators = torch.ops.moekit
    x, *others = (tensor.to(device) for tensor in random_layer())
    turned = x.mT.contiguous().mT.requires_grad_()
    torch.library.opcheck(operators.fused_experts, (turned, *others, "swiglu"))
    softmax = (2, "softmax", None, 1.0, 1, None, None, 1)
    torch.library.opcheck(operators.route_weights, (turned, *softmax, *[None] * 5))
    scale, shared_logits = x[0].clone().requires_grad_(), x[:, 0].clone().requires_grad_()
    settings = (2, "renormalize", None, 2.5, 1, None, None, 1)
    torch.library.opcheck(
        operators.route_weights, (turned, *settings, x[1], scale, None, None, shared_logits)
    )
    torch.library.opcheck(operators.sort_by_expert, (others[2], 6, 0))
    torch.library.opcheck(operators.invariant_linear, (x, x[:3], x[0, :3], torch.float32))
    torch.library.opcheck(operators.invariant_rms_norm, (x, x[0], 1e-6))


def test_the_route_operator_returns_the_ids_first():
    logits = torch.randn(5, 8, requires_grad=True)
    ids, weights = torch.ops.moekit.route(logits, 2, "softmax", None, 1.0, 1, None, None, 0, *[None] * 5)
    expected = logits.softmax(-1).topk(2)
    assert torch.equal(ids, expected.indices)
    torch.testing.assert_close(*(torch.autograd.grad(w.sum(), logits) for w in (weights, expected.values)))


def test_tracers_and_the_profiler_see_the_operator():
    layer = random_layer()
    traced = make_fx(lambda *tensors: moekit.fused_experts(*tensors))(*layer)
    other = random_layer()
    assert_rows_close(traced(*other), plain_experts(*other))
    with torch.autograd.profiler.profile() as profile:
        moekit.fused_experts(*layer)
    assert "moekit::fused_experts" in [event.name for event in profile.function_events]


def test_a_lazily_negated_view_keeps_its_sign():
    layer = random_layer()
    negated = torch.complex(layer.x, layer.x).conj().imag
    assert_rows_close(moekit.fused_experts(negated, *layer[1:]), plain_experts(-layer.x, *layer[1:]))


def test_a_whole_block_compiles_once_for_any_length(device):
    moe = moekit.MoE(8, 2, 64, 32, identity_experts=2, shared_inter=48, shared_gated=True, device=device)
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 11):
            x = torch.randn(3, tokens, 64).to(device)
            assert_rows_close(compiled(x), moe(x))
