"""The operator behind `fused_experts`. Its arguments are flat, and its tokens lie in one dimension."""

from typing import Any

from torch import Tensor

from moekit import _core
from moekit._operator import define

# With `w_up`, `w_gate_up` holds the gate alone, and so does `b_gate_up` with `b_up`.
# With `format`, the three weights are the values of QuantizedWeights, whose other parts follow.
ARGUMENTS = """
    Tensor x, Tensor w_gate_up, Tensor w_down, Tensor topk_ids, Tensor topk_weights, str activation,
    Tensor? addend=None, Tensor? b_gate_up=None, Tensor? b_down=None, Tensor? w_up=None, Tensor? b_up=None,
    bool transposed=False, bool interleaved=False, bool weight_on_input=False, int first_expert=0,
    int first_identity=0, int identity_count=0, str? tactic=None, int? chunk_tokens=None,
    bool batch_invariant=False, str? format=None, str? input_format=None, int[]? layouts=None,
    Tensor? gate_up_scales=None, Tensor? gate_up_zero_points=None, Tensor? gate_up_global_scales=None,
    Tensor? up_scales=None, Tensor? up_zero_points=None, Tensor? up_global_scales=None,
    Tensor? down_scales=None, Tensor? down_zero_points=None, Tensor? down_global_scales=None,
    Tensor? gate_up_order=None, Tensor? gate_up_pre_scale=None, Tensor? gate_up_input_scale=None,
    Tensor? down_order=None, Tensor? down_pre_scale=None, Tensor? down_input_scale=None
"""
# The place in `layouts` of the down projection's number of inputs.
DOWN_INPUTS = 15

# Takes the operator's arguments, checks them and allocates the output. The call keeps its tensors alive.
prepare = _core.prepare_experts


def kernel(*arguments: Any) -> Tensor:
    call, y = prepare(*arguments)
    call.run()
    return y


def _fake(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


run = define("fused_experts", f"({ARGUMENTS}) -> Tensor", kernel, _fake, gradient=True)
