import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit
from plain_torch import exact


def softmax(logits):
    return logits.softmax(-1)


# Each method's score, and whether it divides by the sum of the chosen ones.
METHODS = {
    "softmax": (softmax, False),
    "renormalize": (softmax, True),
    "gpt_oss": (softmax, True),
    "deepseek_v2": (softmax, False),
    "deepseek_v3": (torch.sigmoid, True),
    "minimax": (torch.sigmoid, True),
    "deepseek_v4": (lambda logits: torch.nn.functional.softplus(logits).sqrt(), True),
    "ernie": (softmax, True),
    "longcat": (softmax, False),
    "llama4": (torch.sigmoid, False),
    "gemma4": (softmax, True),
}


def assert_weights(weights, expected):
    torch.testing.assert_close(exact(weights), torch.as_tensor(expected).double(), rtol=1e-5, atol=0)


@given(
    seed=st.integers(0, 2**31),
    method=st.sampled_from(list(METHODS)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    tokens=st.sampled_from([(), (0,), (7,), (2, 3)]),
    experts=st.integers(4, 70),
    top_k=st.integers(1, 4),
    renormalize=st.sampled_from([None, False, True]),
    steered=st.booleans(),
)
def test_methods_match_plain_torch(device, seed, method, dtype, tokens, experts, top_k, renormalize, steered):
    torch.manual_seed(seed)
    # Distinct in every type, so that no choice rests on rounding.
    logits = (torch.rand(*tokens, experts).argsort() / 16 - 2).to(device, dtype)
    bias = 4.0 * torch.randint(2, (experts,)).to(device) if steered else None
    expert_scale = torch.rand(experts).to(device) + 0.5
    ids, weights = moekit.route(
        logits,
        top_k,
        method,
        renormalize=renormalize,
        scale=2.5,
        selection_bias=bias,
        expert_scale=expert_scale,
    )

    score, by_default = METHODS[method]
    scores = score(exact(logits))
    expected_ids = (scores + exact(bias) if steered else scores).topk(top_k).indices
    expected = scores.gather(-1, expected_ids)
    if by_default if renormalize is None else renormalize:
        expected /= expected.sum(-1, keepdim=True)
    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
    assert torch.equal(ids.cpu(), expected_ids)
    assert_weights(weights, 2.5 * expected * exact(expert_scale)[expected_ids])


def test_a_dropped_group_never_beats_a_negative_score(device):
    bias = torch.tensor([-2.0, -2, -2, -2, -1, -1, -2, -2], device=device)
    ids, _ = moekit.route(
        bias.new_zeros(1, 8), 2, "deepseek_v3", groups=4, kept_groups=1, selection_bias=bias
    )
    assert ids.tolist() == [[4, 5]]


@pytest.mark.parametrize(("method", "expected"), [("deepseek_v2", [0, 1]), ("deepseek_v3", [2, 3])])
def test_each_method_scores_groups_its_own_way(device, method, expected):
    logits = torch.tensor([3.0, -3, 2, 1], device=device)
    assert moekit.route(logits, 2, method, groups=2, kept_groups=1)[0].tolist() == expected


def test_sparsemixer_shares_only_among_near_winners(device):
    logits = torch.tensor([1.0, 2.0, 1.5, -1.0], device=device)
    ids, weights = moekit.route(logits, 2, "sparsemixer", jitter=0.15)
    assert ids.tolist() == [1, 2]
    assert_weights(weights, [torch.tensor(0.5).sigmoid(), 1])


def test_a_table_chooses_by_token_id(device):
    table = torch.tensor([[0, 1], [3, 2], [1, 3]], device=device)
    token_ids = torch.tensor([[2, 1]], device=device)
    logits = torch.zeros(1, 2, 4, device=device)
    ids, weights = moekit.route(logits, 2, "deepseek_v4", token_ids=token_ids, expert_table=table)
    assert torch.equal(ids, table[token_ids])
    assert_weights(weights, torch.full((1, 2, 2), 0.5))


def test_fused_shared_experts_are_gated_but_not_scaled(device):
    logits = torch.tensor([[0.0, 1, 0]], device=device)
    ids, weights = moekit.route(logits, 1, scale=2.5, fused_shared=2, shared_gate_logits=logits[:, 0])
    assert ids.tolist() == [[1, 3, 4]]
    assert_weights(weights, [[2.5, 0.5, 0.5]])


@given(
    seed=st.integers(0, 2**31),
    tokens=st.integers(0, 300),
    experts=st.integers(1, 20),
    first_expert=st.integers(0, 3),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_sort_is_stable_and_has_its_inverse(device, seed, tokens, experts, first_expert, dtype):
    torch.manual_seed(seed)
    ids = torch.randint(-1, first_expert + experts + 1, (tokens, 3), dtype=dtype)
    offsets, slots, positions = moekit.sort_by_expert(ids.to(device), experts, first_expert=first_expert)

    local = (ids.flatten() - first_expert).tolist()
    live = sorted((slot for slot, expert in enumerate(local) if 0 <= expert < experts), key=local.__getitem__)
    row_of = {slot: row for row, slot in enumerate(live)}
    assert slots.tolist() == live + [-1] * (len(local) - len(live))
    assert positions.tolist() == [row_of.get(slot, -1) for slot in range(len(local))]
    assert offsets.tolist() == [sum(local[slot] < expert for slot in live) for expert in range(experts + 1)]
