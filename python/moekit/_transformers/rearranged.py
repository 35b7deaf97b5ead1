"""Takes over a gpt-oss whose MXFP4 weights transformers has rearranged for its own kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from moekit._transformers.interface import NAME
from moekit._transformers.stored import mxfp4_experts
from moekit._transformers.weights import forbid_saving, replace_weights

REARRANGED = "Mxfp4GptOssExperts"


def rearranged_blocks(model: nn.Module) -> list[str]:
    """The paths of the blocks that hold such experts, with their weights loaded."""
    return [
        path.rpartition(".")[0]
        for path, module in model.named_modules()
        if type(module).__name__ == REARRANGED and module.down_proj_precision_config is not None
    ]


def restore_block(model: Any, path: str) -> None:
    """Puts in gpt-oss's usual block, as loading with moekit would have left it."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    old = model.get_submodule(path)
    with torch.device("meta"):
        block: Any = GptOssMLP(model.config).train(old.training)
    block.router = old.router
    for name in ("gate_up_proj_bias", "down_proj_bias"):
        bias = getattr(old.experts, name)
        setattr(block.experts, name, nn.Parameter(bias.to(old.router.weight.dtype), bias.requires_grad))
    stored = (_as_stored(old.experts, name) for name in ("gate_up_proj", "down_proj"))
    replace_weights(block.experts, mxfp4_experts(*stored))
    model.config._experts_implementation = NAME
    model.set_submodule(path, block)
    forbid_saving(model)


def _as_stored(experts: Any, name: str) -> tuple[Tensor, Tensor]:
    """The values and the scales, by the steps with which transformers saves them."""
    values, scales = (
        tensor.storage.layout.unswizzle_data(tensor.storage.data).mT
        for tensor in (getattr(experts, name), getattr(experts, f"{name}_precision_config").weight_scale)
    )
    # A layout may pad the values.
    return values[:, : scales.shape[1], : 16 * scales.shape[2]], scales
