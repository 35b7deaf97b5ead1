"""vLLM's Triton kernels, with its own choice of tile and with others that suit the experts' rows."""

from functools import partial

from torch import Tensor
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from comparison.workload import Batch, Call, Layer

KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
TILES = [
    (16, 32, 128, 1, 4, 5),
    (16, 64, 128, 1, 4, 4),
    (16, 64, 256, 1, 4, 3),
    (16, 128, 128, 1, 4, 3),
    (32, 128, 128, 1, 4, 3),
    (64, 128, 64, 1, 4, 4),
    (64, 128, 128, 16, 4, 3),
    (64, 256, 64, 1, 8, 4),
    (128, 128, 64, 16, 8, 3),
    (128, 256, 64, 1, 8, 4),
    (128, 256, 64, 16, 8, 4),
]
SCALE_BLOCK = 128


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    if layer.format == "fp8":
        (gate_up, gate_up_scales), (down, down_scales) = layer.fp8
        quantization = fp8_w8a8_moe_quant_config(gate_up_scales, down_scales, block_shape=[SCALE_BLOCK] * 2)
    else:
        (gate_up, down), quantization = layer.plain, None

    def call(config: dict[str, int] | None, batch: Batch) -> Tensor:
        with override_config(config):
            y: Tensor = fused_experts(
                batch.x, gate_up, down, batch.weights, batch.ids, quant_config=quantization
            )
        return y

    calls: dict[str, Call] = {"its own tile": partial(call, None)}
    rows = tokens * layer.top_k / layer.experts
    for tile in TILES:
        if not min(rows / 2, 64) <= tile[0] <= max(4 * rows, 16):
            continue
        config = dict(zip(KEYS, tile, strict=True), SPLIT_K=1)
        if quantization is not None:
            config["BLOCK_SIZE_K"] = SCALE_BLOCK
        calls[" ".join(str(config[key]) for key in KEYS)] = partial(call, config)
    return calls
