"""PyTorch's grouped GEMM, with the fewest of its own operations round it."""

import torch
from torch import Tensor
from torch.nn import functional

from comparison.workload import Batch, Call, Layer


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    gate_up, down = layer.plain
    experts = torch.arange(layer.experts, dtype=torch.int32, device=layer.device)
    rows = torch.arange(tokens * layer.top_k, device=layer.device)

    def call(batch: Batch) -> Tensor:
        ids, slots = batch.ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        inputs = batch.x.index_select(0, slots // layer.top_k)
        gate, up = functional.grouped_mm(inputs, gate_up.mT, offs=ends).chunk(2, 1)
        outputs = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
        positions = torch.empty_like(rows).scatter_(0, slots, rows).view_as(batch.ids)
        # Gathers, weighs and sums in one kernel.
        return functional.embedding_bag(
            positions, outputs, mode="sum", per_sample_weights=batch.weights.to(outputs.dtype)
        )

    return {"grouped_mm": call}
