"""The experts of transformers' Qwen3-MoE, in its two fast implementations."""

import torch
from torch import nn
from transformers.models.qwen3_moe import configuration_qwen3_moe, modeling_qwen3_moe

from comparison.workload import Call, Layer

# batched_mm copies an expert's weights for every slot.
MOST_BATCHED_TOKENS = 8


def settings(layer: Layer, tokens: int) -> dict[str, Call]:
    names = ("grouped_mm", "batched_mm") if tokens <= MOST_BATCHED_TOKENS else ("grouped_mm",)
    return {name: _call(layer, name) for name in names}


def _call(layer: Layer, implementation: str) -> Call:
    module = experts_module(layer, implementation)
    return lambda batch: module(*batch)


def experts_module(layer: Layer, implementation: str) -> modeling_qwen3_moe.Qwen3MoeExperts:
    config = configuration_qwen3_moe.Qwen3MoeConfig.from_dict(
        {"num_experts": layer.experts, "hidden_size": layer.hidden, "moe_intermediate_size": layer.inter}
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = modeling_qwen3_moe.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (nn.Parameter(weight, False) for weight in layer.plain)
    return module
