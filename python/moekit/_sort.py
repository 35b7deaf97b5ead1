"""The stable sort of a batch's slots by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit import _core
from moekit._operator import define
from moekit._tensors import current_stream, with_adjacent_columns


class SortedSlots(NamedTuple):
    """Slot `t·top_k + j` is token t's j-th choice. All three tensors are int32."""

    offsets: Tensor
    """`[experts + 1]`: the e-th expert owns rows `offsets[e]` to `offsets[e + 1] - 1`."""
    slots: Tensor
    """`[tokens·top_k]`: each row's slot, and -1 after the last row."""
    positions: Tensor
    """`[tokens·top_k]`: each slot's row, or -1 if its id is not among the experts."""


def sort_by_expert(topk_ids: Tensor, experts: int, *, first_expert: int = 0) -> SortedSlots:
    """Sorts the slots of `topk_ids`, `[tokens, top_k]`, by expert. An expert's slots keep their order."""
    return SortedSlots(*_operator(topk_ids, experts, first_expert))


def _outputs(topk_ids: Tensor, experts: int, **_: Any) -> tuple[Tensor, ...]:
    sizes = (experts + 1, topk_ids.numel(), topk_ids.numel())
    return tuple(topk_ids.new_empty(size, dtype=torch.int32) for size in sizes)


def _kernel(topk_ids: Tensor, experts: int, first_expert: int) -> tuple[Tensor, ...]:
    workspace = topk_ids.new_empty(_core.sort_workspace_bytes(topk_ids, experts), dtype=torch.uint8)
    offsets, slots, positions = _outputs(topk_ids, experts)
    _core.sort_by_expert(
        with_adjacent_columns(topk_ids),
        offsets,
        slots,
        positions,
        first_expert,
        experts,
        workspace.data_ptr(),
        current_stream(topk_ids),
        torch.get_num_threads(),
    )
    return offsets, slots, positions


_operator = define(
    "sort_by_expert",
    "(Tensor topk_ids, int experts, int first_expert) -> (Tensor, Tensor, Tensor)",
    _kernel,
    _outputs,
)
