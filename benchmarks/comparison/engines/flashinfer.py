"""TensorRT-LLM's CUTLASS kernels as FlashInfer ships them, with the tactics that its tuner picks."""

import flashinfer
import torch
from torch import Tensor

from comparison.workload import Batch, Call, Layer


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    scales = []
    if layer.format == "fp8":
        (gate_up, gate_up_scales), (down, down_scales) = layer.fp8
        scales = [_up_first(gate_up_scales), down_scales]
    else:
        gate_up, down = layer.plain
    up_gate = _up_first(gate_up)
    tuned = False

    def call(batch: Batch) -> Tensor:
        nonlocal tuned
        y = torch.empty_like(batch.x)
        with flashinfer.autotune(not tuned):
            flashinfer.cutlass_fused_moe(
                *batch,
                up_gate,
                down,
                y.dtype,
                scales,
                output=y,
                use_deepseek_fp8_block_scale=layer.format == "fp8",
                tune_max_num_tokens=tokens,
            )
        tuned = True
        return y

    return {"cutlass, autotuned": call}


def _up_first(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return torch.cat([up, gate], 1)
