"""A plain call of `fused_experts` skips the operator, and must not differ from it."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moekit
from plain_torch import assert_rows_close, plain_experts, random_layer

EXPERTS, HIDDEN, INTER = 6, 64, 32


def outcome(arguments):
    try:
        return moekit.fused_experts(**arguments).tolist(), moekit.last_kernel()
    except (ValueError, NotImplementedError) as error:
        return type(error), str(error)


def draw_arguments(draw, device):
    """Some of these contradict themselves."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def seldom(usual, *others):
        return pick(*others) if draw(st.integers(0, 9)) == 9 else usual

    def normal(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    layer = random_layer(device, torch.bfloat16, tokens=4)
    format = pick(None, "fp8", "mxfp4", "nvfp4", "int4")
    separate = draw(st.booleans())

    def stored(weight):
        own = seldom(format, None, "int8")
        return weight if own is None else moekit.quantize(weight.contiguous(), own)

    def transform(inputs):
        made = moekit.InputTransform(order=torch.randperm(inputs), pre_scale=normal(inputs), device=device)
        return seldom(pick(None, made) if format else None, made, torch.nn.BatchNorm1d(inputs))

    whole_bias = normal(EXPERTS, 2 * INTER)
    halves = tuple(whole_bias.chunk(2, dim=1))
    return layer._asdict() | {
        "w_gate_up": tuple(map(stored, layer.w_gate_up.chunk(2, 1))) if separate else stored(layer.w_gate_up),
        "w_down": stored(layer.w_down),
        "activation": pick("swiglu", "clamped_swiglu:limit=1"),
        "b_gate_up": seldom(pick(None, halves if separate else whole_bias), whole_bias, halves, halves[:1]),
        "b_down": pick(None, normal(EXPERTS, HIDDEN)),
        "transposed": seldom(False, True),
        "interleaved": pick(False, not separate),
        "first_expert": pick(0, 2),
        "identity_ids": seldom(None, range(2), range(0), range(0, 2, 2), [0]),
        "weight_on_input": pick(False, True),
        "addend": pick(None, normal(4, HIDDEN), normal(HIDDEN, 4).T),
        "tactic": seldom(None, "cpu.strided", "simt"),
        "chunk_tokens": pick(None, 3),
        "input_format": seldom("plain", "fp8_token", "fp8_block"),
        "gate_up_input": transform(HIDDEN),
        "down_input": transform(INTER),
        "batch_invariant": pick(False, True),
    }


@settings(max_examples=200)
@given(data=st.data())
def test_it_gives_the_operators_bits_or_its_error(device, data):
    arguments = draw_arguments(data.draw, device)
    with mock.patch.object(moekit._training, "run", wraps=moekit._training.run) as operator:
        direct = outcome(arguments)
    operator.assert_not_called()
    with mock.patch.object(moekit._core, "try_experts", return_value=None):
        assert direct == outcome(arguments)


@pytest.mark.parametrize("place", range(3))
def test_a_lazily_negated_tensor_keeps_its_sign(place):
    layer = list(random_layer())
    layer[place] = layer[place]._neg_view()
    assert_rows_close(moekit.fused_experts(*layer), plain_experts(*(t.resolve_neg() for t in layer)))


def test_lazily_negated_ids_keep_their_sign():
    layer = random_layer()
    negated = layer._replace(topk_ids=(-layer.topk_ids)._neg_view())
    assert torch.equal(moekit.fused_experts(*negated), moekit.fused_experts(*layer))


def test_buffers_are_read_anew_for_each_call():
    x, w_gate_up, w_down, ids, weights = random_layer(dtype=torch.bfloat16)
    gate_up, down = moekit.quantize((w_gate_up, w_down), "fp8")
    before = moekit.fused_experts(x, gate_up, down, ids, weights)
    down._buffers["scales"] = 2 * down._buffers["scales"]
    assert torch.equal(moekit.fused_experts(x, gate_up, down, ids, weights), 2 * before)
