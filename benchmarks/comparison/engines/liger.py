"""Liger's Triton kernels, autotuned. They are made for training, so they also store GEMM 1's sums."""

from functools import partial

import triton.testing
from liger_kernel.ops import fused_moe, fused_moe_kernels

from comparison.workload import Call, Layer

TUNED_KERNELS = (
    "_fused_up_proj_swiglu_kernel",
    "_fused_down_proj_kernel",
    "_token_gather_weighted_sum_kernel",
)


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    # Left alone, Liger would keep what was best for the first token count, and spend 125 ms on each of a
    # hundred tiles.
    for name in TUNED_KERNELS:
        kernel = getattr(fused_moe_kernels, name)
        kernel.cache.clear()
        kernel.do_bench = partial(triton.testing.do_bench, warmup=0, rep=2)
    gate_up, down = layer.plain
    function = fused_moe.LigerFusedMoEFunction
    return {"autotuned": lambda batch: function.apply(batch.x, gate_up, down, batch.ids, batch.weights)}
