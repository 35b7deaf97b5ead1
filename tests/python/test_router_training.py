"""The router's gradient and losses, replayed routing, and padding."""

import pytest
import torch
from torch.nn.functional import one_hot, softplus

import moekit
from plain_torch import exact, plain_experts
from plain_training import assert_gradients_close, gradients_of, leaves

pytestmark = pytest.mark.usefixtures("one_thread")

SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "llama4": torch.sigmoid,
    "deepseek_v4": lambda z: softplus(z).sqrt(),
}


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("method", SCORES)
def test_the_weights_have_autograds_gradients(method, renormalize, device):
    tensors = {
        "logits": 2 * torch.randn(7, 8),
        "expert_scale": torch.rand(8) + 1,
        "shared_gate_logits": torch.randn(7),
    }
    wanted = leaves({name: tensor.to(device) for name, tensor in tensors.items()})
    bias = torch.randn(8).to(device) / 10
    ids, weights = moekit.route(
        **wanted,
        top_k=3,
        method=method,
        renormalize=renormalize,
        scale=2.5,
        selection_bias=bias,
        fused_shared=2,
    )
    assert not ids.requires_grad
    logits, expert_scale, shared = map(exact, wanted.values())
    chosen = ids[:, :3].cpu()
    scores = SCORES[method](logits).gather(1, chosen)
    routed = 2.5 * expert_scale[chosen] * scores / (scores.sum(1, keepdim=True) if renormalize else 1)
    expected = torch.cat((routed, shared.sigmoid()[:, None].expand(7, 2)), 1)
    assert_gradients_close(gradients_of(weights, wanted), gradients_of(expected, wanted), 1e-5)


def test_sparsemixer_has_the_gradient_of_its_weights(device):
    logits = (3 + torch.randn(20, 8) / 2).to(device).requires_grad_()
    ids, weights = moekit.route(logits, 2, "sparsemixer", jitter=0.1)
    z, ids, shares = exact(logits), ids.cpu(), []
    for slot in range(2):
        winner = z.gather(1, ids[:, slot, None])
        near = (winner - z) / torch.maximum(z.abs(), winner) <= 0.2
        if slot == 1:
            near &= one_hot(ids[:, 0], 8) == 0
        shares.append(winner.exp() / (z.exp() * near).sum(1, keepdim=True))
    wanted = {"logits": logits}
    assert_gradients_close(gradients_of(weights, wanted), gradients_of(torch.cat(shares, 1), wanted), 1e-5)


@pytest.mark.parametrize("method", ["softmax", "renormalize", "deepseek_v3", "deepseek_v4"])
def test_extreme_logits_have_finite_gradients(method, device):
    inf, nan = float("inf"), float("nan")
    rows = [[-200.0] * 4, [inf, 0, -inf, nan], [-inf] * 4, [300, -300, 0, 0]]
    logits = torch.tensor(rows, device=device, requires_grad=True)
    assert gradients_of(moekit.route(logits, 2, method)[1], {"z": logits})["z"].isfinite().all()


@pytest.mark.parametrize("method", ["softmax", "renormalize", "deepseek_v3"])
def test_replayed_routing_keeps_its_ids_and_weighs_them_afresh(method, device):
    logits = torch.randn(2, 5, 8).to(device).requires_grad_()
    options = {"scale": 2.0, "fused_shared": 1}
    if method == "deepseek_v3":
        options |= {"groups": 4, "kept_groups": 2, "selection_bias": torch.randn(8).to(device)}
    ids, weights = moekit.route(logits, 3, method, **options)
    same_ids, same_weights = moekit.route(logits, 3, method, topk_ids=ids, **options)
    assert torch.equal(same_ids, ids)
    assert torch.equal(same_weights, weights)
    assert torch.equal(*(gradients_of(w, {"z": logits})["z"] for w in (weights, same_weights)))

    moved_ids, moved_weights = moekit.route(-logits, 3, method, topk_ids=ids, **options)
    assert torch.equal(moved_ids, ids)
    scores = (-logits).sigmoid() if method == "deepseek_v3" else (-logits).softmax(-1)
    scores = scores.gather(-1, ids[..., :3])
    expected = 2 * scores / (1 if method == "softmax" else scores.sum(-1, keepdim=True))
    torch.testing.assert_close(moved_weights[..., :3], expected)


def test_the_losses_have_their_known_values(device):
    logits = torch.zeros(4, 4, device=device)
    even = torch.arange(8, device=device).view(4, 2) % 4
    assert moekit.load_balancing_loss(logits, even).item() == pytest.approx(1)
    assert moekit.router_z_loss(logits).item() == pytest.approx(1.9218, abs=1e-4)
    logits[:, 0] = 50
    assert moekit.load_balancing_loss(logits, even[:, :1] * 0).item() == pytest.approx(4)
    # The sigmoids are 1, ½, ½ and ½.
    assert moekit.load_balancing_loss(logits, even * 0, method="deepseek_v3").item() == pytest.approx(1.6)


def test_the_balancing_loss_is_that_of_transformers_over_top_k(device):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = torch.randn(3, 6, 8).to(device).requires_grad_()
    mask = (torch.rand(3, 6) > 0.3).to(device, torch.int64)
    ours = moekit.load_balancing_loss(logits, moekit.route(logits, 2)[0], mask)
    theirs = load_balancing_loss_func((logits.flatten(0, 1),), 8, 2, mask) / 2
    torch.testing.assert_close(ours, theirs)
    assert_gradients_close(gradients_of(ours, {"z": logits}), gradients_of(theirs, {"z": logits}), 1e-5)


def test_padding_reaches_no_loss_even_with_nan(device):
    logits = torch.randn(6, 8).to(device)
    mask = torch.tensor([True, False, True, True, False, True], device=device)
    padded = logits.masked_fill(~mask[:, None], float("nan")).requires_grad_()
    ids = moekit.route(logits, 2)[0]
    loss = moekit.load_balancing_loss(padded, ids, mask) + moekit.router_z_loss(padded, mask)
    torch.testing.assert_close(
        loss, moekit.load_balancing_loss(logits[mask], ids[mask]) + moekit.router_z_loss(logits[mask])
    )
    loss.backward()
    assert padded.grad.isfinite().all()
    assert not padded.grad[~mask].any()
    assert (
        moekit.load_balancing_loss(padded, ids, mask & False)
        == moekit.router_z_loss(padded, mask & False)
        == 0
    )


def test_a_block_has_autograds_gradients(device):
    moe = moekit.MoE(8, 2, 64, 32, scale=2.5, bias=True, shared_inter=48, shared_gated=True, device=device)
    x = torch.randn(12, 64).to(device).requires_grad_()
    wanted = dict(moe.named_parameters()) | {"x": x}
    y, routing = moe(x, return_routing=True)

    def plain(experts, ids, weights):
        biases = {"b_gate_up": experts.b_gate_up, "b_down": experts.b_down}
        return plain_experts(x, experts.w_gate_up, experts.w_down, ids, weights, **biases)

    weights = 2.5 * (exact(x) @ exact(moe.router.weight).T).gather(1, routing.topk_ids.cpu()).softmax(1)
    gate = (exact(x) @ exact(moe.shared_gate.weight).T).sigmoid()
    expected = plain(moe.experts, routing.topk_ids, weights) + plain(
        moe.shared, torch.zeros(12, 1).long(), gate
    )
    assert_gradients_close(gradients_of(y, wanted), gradients_of(expected, wanted), 2e-5)


@pytest.mark.parametrize("latent", [None, 32])
def test_padding_reaches_no_expert_of_a_block(latent, device):
    moe = moekit.MoE(
        8, 2, 64, 32, bias=True, shared_inter=48, shared_gated=True, latent=latent, device=device
    )
    x, mask = torch.randn(2, 6, 64).to(device), (torch.arange(12).view(2, 6) % 6 < 4).to(device)
    wanted = dict(moe.named_parameters())
    y, routing = moe(x.masked_fill(~mask[..., None], float("nan")), token_mask=mask, return_routing=True)
    assert (routing.topk_ids[~mask] == -1).all()
    assert not y[~mask].any()
    assert_gradients_close(gradients_of(y.sum(), wanted), gradients_of(moe(x[mask]).sum(), wanted), 2e-5)


def test_a_block_replays_its_routing(device):
    moe = moekit.MoE(8, 2, 64, 32, device=device)
    x = torch.randn(2, 6, 64).to(device)
    y, recorded = moe(x, return_routing=True)
    assert torch.equal(moe(x, topk_ids=recorded.topk_ids), y)
    assert torch.equal(
        moe(-x, topk_ids=recorded.topk_ids, return_routing=True)[1].topk_ids, recorded.topk_ids
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda z: moekit.route(z, 2, topk_ids=torch.zeros(4, 3).long()),
            r"topk_ids must be integers \[4, 2\]",
        ),
        (lambda z: moekit.route(z, 2, "sparsemixer", topk_ids=torch.zeros(4, 2).long()), "cannot replay"),
        (lambda z: moekit.route(z, 2, token_mask=torch.ones(3)), r"token_mask must be \[4\]"),
        (lambda z: moekit.router_z_loss(z, torch.ones(4, 1)), r"token_mask must be \[4\]"),
        (lambda z: moekit.load_balancing_loss(z, z), "topk_ids must be int32 or int64"),
        (lambda z: moekit.load_balancing_loss(z, z.long(), method="best"), "unknown method 'best'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(4, 8))
