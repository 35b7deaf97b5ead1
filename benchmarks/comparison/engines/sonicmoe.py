"""SonicMoE in its inference mode. Its GEMMs tune themselves at the first call."""

import sonicmoe
import torch
from sonicmoe.enums import ActivationType
from torch import Tensor

from comparison.workload import Batch, Call, Layer


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    gate_up, down = (weight.permute(1, 2, 0) for weight in layer.plain)
    slot_tokens = torch.arange(tokens * layer.top_k, dtype=torch.int32, device=layer.device) // layer.top_k

    def call(batch: Batch) -> Tensor:
        y: Tensor = sonicmoe.moe_general_routing_inputs(
            batch.x,
            batch.weights.flatten(),
            slot_tokens,
            batch.ids.flatten(),
            w1=gate_up,
            b1=None,
            w2=down,
            b2=None,
            E=layer.experts,
            stream_id=torch.cuda.current_stream().cuda_stream,
            activation_type=ActivationType.SWIGLU,
            is_inference_mode_enabled=True,
            concat_layout=True,
        )[0]
        return y

    return {"general routing": call}
