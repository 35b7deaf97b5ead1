from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit
from plain_torch import ERROR_LIMITS, GATED, PLAIN, assert_rows_close, plain_experts, random_layer


@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(list(ERROR_LIMITS)),
    tokens=st.integers(0, 70),
    experts=st.integers(1, 12),
    top_k=st.integers(1, 5),
    hidden=st.sampled_from([33, 64, 72, 128]),
    inter=st.sampled_from([17, 32, 64]),
    activation=st.sampled_from([*GATED, *PLAIN]),
    first_expert=st.sampled_from([0, 5]),
    extras=st.sets(st.sampled_from(["b_gate_up", "b_down", "addend", "identity_ids", "weight_on_input"])),
    transposed=st.booleans(),
    gate_layout=st.sampled_from(["first", "interleaved", "separate"]),
)
def test_any_mix_of_options_matches_plain_torch(
    device,
    seed,
    dtype,
    tokens,
    experts,
    top_k,
    hidden,
    inter,
    activation,
    first_expert,
    extras,
    transposed,
    gate_layout,
):
    torch.manual_seed(seed)
    gated = activation in GATED
    x, w_gate_up, w_down, _, weights = random_layer(
        device, dtype, tokens, experts, top_k, hidden, inter, gated
    )
    end = first_expert + experts
    ids = torch.randint(first_expert - 1, end + 3, (tokens, top_k)).to(device)
    choices = {
        "b_gate_up": torch.randn(w_gate_up.shape[:2]).to(x),
        "b_down": torch.randn(experts, hidden).to(x),
        "addend": torch.randn(tokens, hidden).to(x),
        "identity_ids": range(end, end + 2),
        "weight_on_input": True,
    }
    options = {name: choices[name] for name in extras} | {"first_expert": first_expert}
    expected = plain_experts(x, w_gate_up, w_down, ids, weights, activation, **options)

    def stored(tensor):
        return (tensor.mT if transposed and tensor.dim() == 3 else tensor).contiguous()

    def stored_gate_up(tensor):
        if not gated or gate_layout == "first":
            return stored(tensor)
        if gate_layout == "separate":
            return tuple(map(stored, tensor.chunk(2, 1)))
        return stored(torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2))

    if "b_gate_up" in options:
        options["b_gate_up"] = stored_gate_up(options["b_gate_up"])
    options |= {"transposed": transposed, "interleaved": gated and gate_layout == "interleaved"}
    y = moekit.fused_experts(
        x, stored_gate_up(w_gate_up), stored(w_down), ids, weights, activation, **options
    )
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_rows_close(y, expected)


def test_empty_batch_then_a_full_one(device):
    assert moekit.fused_experts(*random_layer(device, tokens=0)).shape == (0, 64)
    layer = random_layer(device)
    assert_rows_close(moekit.fused_experts(*layer), plain_experts(*layer))


def test_index_width_does_not_change_the_bits(device):
    layer = random_layer(device, torch.bfloat16)
    narrow = layer._replace(topk_ids=layer.topk_ids.int())
    assert torch.equal(moekit.fused_experts(*layer), moekit.fused_experts(*narrow))


def test_a_wide_id_does_not_wrap_round_to_an_expert(device):
    layer = random_layer(device)
    assert not moekit.fused_experts(*layer._replace(topk_ids=layer.topk_ids + 2**32)).any()


def test_a_bad_row_stays_in_its_row(device):
    layer = random_layer(device, tokens=4)
    clean = moekit.fused_experts(*layer)
    layer.x[3] = torch.nan
    assert torch.equal(moekit.fused_experts(*layer)[:3], clean[:3])


def test_clamps_give_the_known_value(device):
    x = torch.ones(1, 1, device=device)
    w_gate_up = x.new_tensor([[[20], [-30]]])
    y = moekit.fused_experts(x, w_gate_up, x[None], x.long() - 1, x, "clamped_swiglu:limit=10")
    assert y.item() == pytest.approx(-99.99546, rel=1e-5)


@pytest.mark.parametrize("through_data", [False, True])
def test_overwritten_weights_are_read_again(device, through_data):
    layer = random_layer(device, torch.bfloat16)
    moekit.fused_experts(*layer)
    for weight in (layer.w_gate_up, layer.w_down):
        (weight.data if through_data else weight).copy_(weight.flip(0))
    assert_rows_close(moekit.fused_experts(*layer), plain_experts(*layer))


VIEWS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "padded": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "misaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "broadcast": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    layer = [VIEWS[view](tensor) for tensor in random_layer(device, torch.bfloat16)]
    assert_rows_close(moekit.fused_experts(*layer), plain_experts(*layer))


def test_odd_sizes(device):
    layer = random_layer(device, torch.float16, hidden=1025, inter=33)
    assert_rows_close(moekit.fused_experts(*layer), plain_experts(*layer))


def test_the_stride_of_a_single_row_does_not_choose_the_kernel(device):
    layer = random_layer(device, torch.bfloat16, tokens=1, experts=1, hidden=128, inter=128)
    odd = [tensor.as_strided(tensor.shape, (3, *tensor.stride()[1:])) for tensor in layer]
    assert moekit.explain(*odd).kernel == moekit.explain(*layer).kernel


@pytest.mark.parametrize("tokens", [(), (2, 3), (2, 0, 3)])
def test_leading_dimensions(tokens):
    x, w_gate_up, w_down, ids, weights = layer = random_layer(tokens=torch.Size(tokens).numel())
    x, ids, weights = (tensor.view(*tokens, tensor.shape[1]) for tensor in (x, ids, weights))
    y = moekit.fused_experts(x, w_gate_up, w_down, ids, weights, addend=x)
    assert_rows_close(y, plain_experts(*layer, addend=layer.x).view(x.shape))


def test_shards_sum_to_the_whole(device):
    x, w_gate_up, w_down, ids, weights = layer = random_layer(device)
    y = None
    for first in (0, 3):
        held = slice(first, first + 3)
        y = moekit.fused_experts(x, w_gate_up[held], w_down[held], ids, weights, first_expert=first, addend=y)
    assert_rows_close(y, plain_experts(*layer))


def test_chunks_bound_the_workspace(device):
    layer = random_layer(device, tokens=2000)
    assert moekit.explain(*layer, chunk_tokens=64).workspace_bytes < moekit.explain(*layer).workspace_bytes
    assert_rows_close(moekit.fused_experts(*layer, chunk_tokens=64), plain_experts(*layer))


def test_each_listed_tactic_can_be_forced_and_is_reported(device):
    layer = random_layer(device, torch.bfloat16, hidden=256, inter=128)
    explanation = moekit.explain(*layer)
    assert explanation.layer == "6 experts, top-2, hidden 256, inter 128, swiglu, bf16"
    moekit.fused_experts(*layer)
    assert moekit.last_kernel() == explanation.kernel
    assert explanation.tactics[explanation.kernel] is None

    expected = plain_experts(*layer)
    for tactic, refusal in explanation.tactics.items():
        if refusal is None:
            assert_rows_close(moekit.fused_experts(*layer, tactic=tactic), expected)
            assert moekit.last_kernel() == tactic
        else:
            with pytest.raises(NotImplementedError, match=tactic):
                moekit.fused_experts(*layer, tactic=tactic)


def test_explain_judges_the_strides_too():
    layer = [VIEWS["every_other"](tensor) for tensor in random_layer()]
    explanation = moekit.explain(*layer)
    assert explanation.kernel == "cpu.strided"
    assert [name for name, refusal in explanation.tactics.items() if refusal is None] == ["cpu.strided"]


def test_threads_run_the_same_spec_at_once(device):
    layers = [random_layer(device, torch.bfloat16, tokens=40, inter=96) for _ in range(4)]

    def repeat(layer):
        return [moekit.fused_experts(*layer) for _ in range(20)]

    with ThreadPoolExecutor(len(layers)) as pool:
        results = list(pool.map(repeat, layers))
    for layer, (first, *others) in zip(layers, results, strict=True):
        assert_rows_close(first, plain_experts(*layer))
        assert all(torch.equal(first, other) for other in others)
