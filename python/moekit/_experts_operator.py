"""The operator behind `fused_experts`. Its arguments are flat, and its tokens lie in one dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit import _core
from moekit._operator import define
from moekit._tensors import capsule, current_stream, optional_capsule, with_adjacent_columns

# With `w_up`, `w_gate_up` holds the gate alone, and so does `b_gate_up` with `b_up`.
# With `format`, the three weights are the values of QuantizedWeights, whose other parts follow.
_SCHEMA = """(
    Tensor x, Tensor w_gate_up, Tensor w_down, Tensor topk_ids, Tensor topk_weights, str activation,
    Tensor? addend=None, Tensor? b_gate_up=None, Tensor? b_down=None, Tensor? w_up=None, Tensor? b_up=None,
    bool transposed=False, bool interleaved=False, bool weight_on_input=False, int first_expert=0,
    int first_identity=0, int identity_count=0, str? tactic=None, int? chunk_tokens=None,
    str? format=None, str? input_format=None, int[]? layouts=None,
    Tensor? gate_up_scales=None, Tensor? gate_up_zero_points=None, Tensor? gate_up_global_scales=None,
    Tensor? up_scales=None, Tensor? up_zero_points=None, Tensor? up_global_scales=None,
    Tensor? down_scales=None, Tensor? down_zero_points=None, Tensor? down_global_scales=None,
    Tensor? gate_up_order=None, Tensor? gate_up_pre_scale=None, Tensor? gate_up_input_scale=None,
    Tensor? down_order=None, Tensor? down_pre_scale=None, Tensor? down_input_scale=None
) -> Tensor"""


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
    format: str | None = None,
    input_format: str | None = None,
    layouts: Sequence[int] = (),
    *others: Tensor | None,
) -> tuple[_core.ExpertsCall, Tensor]:
    """Checks a call and allocates its output. The call keeps its tensors alive."""
    y = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
    quantized = None
    if format is not None:
        capsules = [None if tensor is None else capsule(tensor) for tensor in others]
        quantized = _core.quantized_arguments(format, input_format or "plain", layouts, capsules)
    call = _core.prepare_experts(
        capsule(with_adjacent_columns(x)),
        capsule(w_gate_up),
        capsule(w_down),
        capsule(with_adjacent_columns(topk_ids)),
        capsule(with_adjacent_columns(topk_weights)),
        capsule(y),
        None if addend is None else capsule(with_adjacent_columns(addend)),
        optional_capsule(b_gate_up),
        optional_capsule(b_down),
        optional_capsule(w_up),
        optional_capsule(b_up),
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
    )
    return call, y


def _kernel(*arguments: Any) -> Tensor:
    call, y = prepare(*arguments)
    # The allocator reuses this on the same stream only, and keeps it for a graph that is being captured.
    workspace = y.new_empty((call.workspace_bytes() // y.itemsize + 1,))
    call.run(workspace.data_ptr(), torch.get_num_threads())
    return y


def _fake(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


run = define("fused_experts", _SCHEMA, _kernel, _fake)
