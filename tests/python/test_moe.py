import pytest
import torch

import moekit
from plain_torch import assert_rows_close, exact, plain_experts


def plain(experts, x, ids, weights, **options):
    biases = {"b_gate_up": experts.b_gate_up, "b_down": experts.b_down}
    return plain_experts(
        x, experts.w_gate_up, experts.w_down, ids, weights, experts.activation, **biases, **options
    )


def plain_shared(moe, x):
    return plain(moe.shared, x, torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1))


def linear(layer, x):
    return exact(x) @ exact(layer.weight).T + (0 if layer.bias is None else exact(layer.bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_routed_scale_leaves_the_shared_expert_alone(device, dtype):
    moe = moekit.MoE(
        8,
        2,
        64,
        32,
        routing="deepseek_v3",
        scale=2.5,
        selection_bias=True,
        shared_inter=96,
        device=device,
        dtype=dtype,
    )
    moe.selection_bias.normal_(0, 0.2)
    x = torch.randn(10, 64).to(device, dtype)
    scores = linear(moe.router, x).sigmoid()
    ids = (scores + exact(moe.selection_bias)).topk(2).indices
    weights = scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)
    expected = 2.5 * plain(moe.experts, x, ids, weights) + plain_shared(moe, x)
    assert_rows_close(moe(x.view(2, 5, 64)), expected.view(2, 5, 64))


def test_gated_shared_expert_and_biases(device):
    moe = moekit.MoE(
        8,
        3,
        64,
        32,
        routing="softmax",
        router_bias=True,
        bias=True,
        shared_inter=48,
        shared_gated=True,
        device=device,
    )
    x = torch.randn(10, 64).to(device)
    weights, ids = linear(moe.router, x).softmax(1).topk(3)
    shared = linear(moe.shared_gate, x).sigmoid() * plain_shared(moe, x)
    assert_rows_close(moe(x), plain(moe.experts, x, ids, weights) + shared)


@pytest.mark.parametrize("epsilon", [None, 1e-3])
def test_latent_experts(device, epsilon):
    moe = moekit.MoE(
        8, 2, 64, 32, "relu2", latent=24, latent_norm_eps=epsilon, shared_inter=48, device=device
    )
    x = torch.randn(10, 64).to(device)
    logits, ids = linear(moe.router, x).topk(2)
    routed = plain(moe.experts, linear(moe.latent_in, x), ids, logits.softmax(1))
    if epsilon:
        torch.nn.init.normal_(moe.latent_norm.weight)
        routed *= exact(moe.latent_norm.weight) / (routed.square().mean(1, keepdim=True) + epsilon).sqrt()
    assert_rows_close(moe(x), linear(moe.latent_out, routed) + plain_shared(moe, x))


def test_identity_experts_and_weight_on_input(device):
    moe = moekit.MoE(4, 2, 64, 32, routing="llama4", identity_experts=3, weight_on_input=True, device=device)
    x = torch.randn(10, 64).to(device)
    weights, ids = linear(moe.router, x).sigmoid().topk(2)
    assert_rows_close(
        moe(x), plain(moe.experts, x, ids, weights, identity_ids=range(4, 7), weight_on_input=True)
    )


def test_autocast_does_not_round_the_logits():
    moe = moekit.MoE(8, 2, 64, 32, shared_inter=16, shared_gated=True)
    x = torch.randn(10, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = moe(x)
    assert torch.equal(y, moe(x))


def test_selection_bias_stays_fp32():
    moe = moekit.MoE(8, 2, 64, 32, selection_bias=True)
    bias = moe.selection_bias.normal_().clone()
    assert torch.equal(moe.bfloat16().state_dict()["selection_bias"], bias)
    assert moe.experts.w_down.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shared_gated": True}, "MoE: shared_gated needs shared_inter"),
        ({"latent_norm_eps": 1e-6}, "MoE: latent_norm_eps needs latent"),
        ({"latent": 0}, "MoE: latent must be positive, got 0"),
        ({"routing": "best"}, "unknown routing method 'best'"),
        ({"activation": "swish"}, "unknown activation 'swish'"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        moekit.MoE(8, 2, 64, 32, **settings)
