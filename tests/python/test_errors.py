import re

import pytest
import torch
from torch import zeros

import moekit
from plain_torch import random_layer

GATE = zeros(6, 32, 64)

# The layer has 9 tokens, 6 experts, top-2, hidden 64 and inter 32, in fp32.
BAD_LAYERS = [
    ({"w_down": zeros(6, 32, 64)}, "w_down must be [6, 64, 32], got [6, 32, 64]"),
    ({"w_down": zeros(6, 64, 32).half()}, "w_down must be fp32, got fp16"),
    ({"w_down": zeros(6, 64, 32, device="meta")}, "w_down must be on cpu as x is, got meta"),
    ({"transposed": True}, "w_down must be [6, 32, 64], got [6, 64, 32]"),
    (
        {"w_gate_up": zeros(6, 63, 64)},
        "w_gate_up must be [experts, 2·inter, 64] for an x of width 64, got [6, 63, 64]",
    ),
    (
        {"w_gate_up": zeros(64, 64)},
        "w_gate_up must be [experts, 2·inter, 64] for an x of width 64, got [64, 64]",
    ),
    ({"w_gate_up": zeros(0, 64, 64)}, "the number of experts in w_gate_up must be from 1 to 4096, got 0"),
    (
        {"w_gate_up": zeros(6, 64, 64).to(torch.float8_e4m3fn)},
        "w_gate_up must be fp32, fp16 or bf16, got fp8_e4m3",
    ),
    ({"w_gate_up": (GATE, zeros(6, 31, 64))}, "w_gate_up[1] must be [6, 32, 64], got [6, 31, 64]"),
    ({"w_gate_up": (GATE, GATE, GATE)}, "w_gate_up must be a tensor or a pair of tensors, got 3 of them"),
    (
        {"w_gate_up": (GATE, GATE), "activation": "relu"},
        "w_gate_up must be one tensor, since relu has no gate",
    ),
    ({"w_gate_up": (GATE, GATE), "interleaved": True}, "interleaved needs a w_gate_up that holds both"),
    ({"w_gate_up": (GATE, GATE), "b_gate_up": zeros(6, 64)}, "b_gate_up must be a pair if w_gate_up is one"),
    ({"b_gate_up": zeros(6, 32)}, "b_gate_up must be [6, 64], got [6, 32]"),
    ({"b_down": zeros(())}, "b_down cannot have 0 dimensions"),
    ({"x": zeros(9, 64).bfloat16()}, "x must be fp32, got bf16"),
    ({"x": zeros(9, 64).double()}, "x has the unsupported type fp64"),
    ({"x": zeros(3, 3, 64)}, "topk_ids must be [3, 3, width], got [9, 2]"),
    ({"topk_ids": zeros(9, 2)}, "topk_ids must be int32 or int64, got fp32"),
    ({"topk_ids": zeros(9).long()}, "topk_ids must be [9, top_k], got [9]"),
    ({"topk_ids": zeros(9, 33).long()}, "the width of topk_ids must be from 1 to 32, got 33"),
    ({"topk_weights": zeros(9, 3)}, "topk_weights must be [9, 2], got [9, 3]"),
    ({"addend": zeros(1, 64)}, "addend must be [9, 64], got [1, 64]"),
    ({"activation": "swish"}, "unknown activation 'swish'; the activations are swiglu"),
    ({"first_expert": -1}, "first_expert must be from 0 to"),
    ({"first_expert": 2**40}, "first_expert must fit in 32 bits, got 1099511627776"),
    ({"identity_ids": range(5, 8)}, "identity_ids, from 5, overlap the ids of the experts, 0 to 5"),
    ({"identity_ids": range(6, 12, 2)}, "identity_ids must be a range with step 1"),
    ({"tactic": "fastest"}, "unknown tactic 'fastest'; those for cpu are cpu."),
    ({"chunk_tokens": 0}, "chunk_tokens must be from 1 to"),
]

# The logits are [4, 8], and top_k is 2.
BAD_ROUTINGS = [
    ({"top_k": 9}, "top_k"),
    ({"top_k": -1}, "top_k"),
    ({"top_k": 2**40}, "top_k must fit in 32 bits"),
    ({"method": "best"}, "unknown routing method 'best'; the methods are softmax"),
    ({"groups": 4}, "groups=4 needs kept_groups"),
    ({"groups": 3, "kept_groups": 1}, "8 experts do not form 3 equal groups"),
    ({"logits": zeros(4, 8).long()}, "logits must be fp32, fp16 or bf16, got int64"),
    ({"selection_bias": zeros(7)}, "selection_bias must be [8], got [7]"),
]


def starting_with(text):
    return "^" + re.escape(text)


@pytest.mark.parametrize(("change", "message"), BAD_LAYERS, ids=[message for _, message in BAD_LAYERS])
def test_fused_experts_names_the_argument(change, message):
    with pytest.raises(ValueError, match=starting_with(f"fused_experts: {message}")):
        moekit.fused_experts(**random_layer()._asdict() | change)


@pytest.mark.parametrize(("change", "message"), BAD_ROUTINGS, ids=[message for _, message in BAD_ROUTINGS])
def test_route_names_the_argument(change, message):
    with pytest.raises(ValueError, match=starting_with(f"route: {message}")):
        moekit.route(**{"logits": zeros(4, 8), "top_k": 2} | change)


def test_sort_names_the_argument():
    with pytest.raises(ValueError, match="sort_by_expert: experts must be from 1 to 4096, got -5"):
        moekit.sort_by_expert(zeros(4, 2).long(), -5)


@pytest.mark.gpu
def test_tensors_on_two_devices():
    layer = random_layer("cuda")
    with pytest.raises(ValueError, match="fused_experts: topk_ids must be on cuda:0 as x is, got cpu"):
        moekit.fused_experts(*layer._replace(topk_ids=layer.topk_ids.cpu()))
