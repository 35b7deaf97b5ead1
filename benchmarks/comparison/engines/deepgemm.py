"""DeepGEMM's contiguous grouped GEMM. It has no layer of its own, so torch.compile fuses the other steps."""

from typing import Any

import deep_gemm
import torch
from torch import Tensor

from comparison.workload import Batch, Call, Layer

SCALE_BLOCK = 128
LARGEST_FP8 = 448


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    fp8 = layer.format == "fp8"
    gate_up, down = layer.fp8 if fp8 else layer.plain
    multiply = (
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous if fp8 else deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    )
    step = deep_gemm.get_mk_alignment_for_contiguous_layout()
    slots = tokens * layer.top_k
    # A graph cannot depend on the routing, so this is what the worst one needs.
    rows = (slots + min(slots, layer.experts) * (step - 1)) // step * step
    # Each cell compiles anew, and would soon pass the limit of recompilations.
    torch.compiler.reset()
    place = torch.compile(_place, dynamic=False)
    gather = torch.compile(_gather, dynamic=False)
    activate = torch.compile(_activate, dynamic=False)
    combine = torch.compile(_combine, dynamic=False)

    def call(batch: Batch) -> Tensor:
        positions, row_experts, row_tokens = place(batch.ids, layer.experts, rows, step)
        sums = batch.x.new_empty(rows, 2 * layer.inter)
        multiply(gather(batch.x, row_tokens, fp8), gate_up, sums, row_experts)
        outputs = batch.x.new_empty(rows, layer.hidden)
        multiply(activate(sums, fp8), down, outputs, row_experts)
        return combine(outputs, positions, batch.weights)

    return {"contiguous": call}


def _place(topk_ids: Tensor, experts: int, rows: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's row, and each row's expert and token. An expert's rows are padded to `step`, with -1."""
    ids, slots = topk_ids.flatten().sort()
    bounds = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
    padding = -bounds.diff() % step
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]
    return (
        torch.empty_like(places).scatter(0, slots, places).view_as(topk_ids),
        ids.new_full((rows,), -1).scatter(0, places, ids),
        slots.new_zeros(rows).scatter(0, places, slots // topk_ids.shape[1]),
    )


def _gather(x: Tensor, row_tokens: Tensor, fp8: bool) -> Any:
    return tuple(part[row_tokens] for part in _quantized(x)) if fp8 else x[row_tokens]


def _activate(sums: Tensor, fp8: bool) -> Any:
    gate, up = sums.float().chunk(2, 1)
    values = torch.nn.functional.silu(gate) * up
    return _quantized(values) if fp8 else values.to(sums.dtype)


def _combine(outputs: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    terms = [outputs[positions[:, slot]] * weights[:, slot, None] for slot in range(positions.shape[1])]
    return sum(terms[1:], terms[0]).to(outputs.dtype)


def _quantized(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.float().unflatten(1, (-1, SCALE_BLOCK))
    scales = blocks.abs().amax(2).clamp(min=1e-10) / LARGEST_FP8
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales
