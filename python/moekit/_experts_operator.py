"""The operator behind `fused_experts`. Its arguments are flat, and its tokens lie in one dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit import _core
from moekit._operator import define
from moekit._tensors import current_stream, with_adjacent_columns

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


def prepare(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    addend: Tensor | None = None,
    b_gate_up: Tensor | None = None,
    b_down: Tensor | None = None,
    w_up: Tensor | None = None,
    b_up: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    weight_on_input: bool = False,
    first_expert: int = 0,
    first_identity: int = 0,
    identity_count: int = 0,
    tactic: str | None = None,
    chunk_tokens: int | None = None,
    batch_invariant: bool = False,
    format: str | None = None,
    input_format: str | None = None,
    layouts: Sequence[int] = (),
    *others: Tensor | None,
) -> tuple[_core.ExpertsCall, Tensor]:
    """Checks a call and allocates its output. The call keeps its tensors alive."""
    y = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
    quantized = None
    if format is not None:
        quantized = _core.quantized_arguments(format, input_format or "plain", layouts, others)
    call = _core.prepare_experts(
        with_adjacent_columns(x),
        w_gate_up,
        w_down,
        with_adjacent_columns(topk_ids),
        with_adjacent_columns(topk_weights),
        y,
        None if addend is None else with_adjacent_columns(addend),
        b_gate_up,
        b_down,
        w_up,
        b_up,
        activation,
        transposed,
        interleaved,
        weight_on_input,
        first_expert,
        first_identity,
        identity_count,
        tactic or "",
        _core.default_chunk_tokens if chunk_tokens is None else chunk_tokens,
        current_stream(x),
        quantized,
        batch_invariant,
    )
    return call, y


def kernel(*arguments: Any) -> Tensor:
    call, y = prepare(*arguments)
    # The allocator reuses this on the same stream only, and keeps it for a graph that is being captured.
    workspace = y.new_empty((call.workspace_bytes() // y.itemsize + 1,))
    call.run(workspace.data_ptr(), torch.get_num_threads())
    return y


def _fake(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


run = define("fused_experts", f"({ARGUMENTS}) -> Tensor", kernel, _fake, gradient=True)
