"""Gives the modules of a model on the meta device their random weights.

A tensor depends on the seed and its name alone, and an expert's on its id too. So a rank draws only what it
holds, and any parallel layout trains the same model.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from moekit.parallel._dispatch import dispatch_of
from moekit.train_bench._model import LanguageModel

_DEVIATION = 0.02


@torch.no_grad()
def draw_weights(model: LanguageModel, path: str, seed: int, device: torch.device) -> None:
    """For the module at `path` and all that it holds."""
    root = model.get_submodule(path)
    root.to_empty(device=device)
    for tensor in _floats(root, path).values():
        tensor.fill_(torch.nan)
    # A parent's rule may replace its children's.
    for name, module in reversed(list(root.named_modules(prefix=path))):
        # PEFT's wrappers must not change the model.
        name = name.replace(".base_layer", "")
        if "down_proj" in module._parameters:
            deviation = getattr(model.model.config, "initializer_range", _DEVIATION)
            _draw_experts(module, f"{seed} {name}", deviation)
        elif "lora" not in name:
            torch.manual_seed(_seed_of(f"{seed} {name}"))
            model.model._init_weights(module)
    for name, tensor in root.named_parameters(path):
        if "lora_" in name:
            _start_adapter(model, name, tensor)
    if unset := [name for name, tensor in _floats(root, path).items() if tensor.sum().isnan()]:
        raise NotImplementedError(f"transformers {transformers.__version__} has no rule to start {unset[0]}")


def _floats(root: nn.Module, path: str) -> dict[str, Tensor]:
    tensors = (*root.named_parameters(path), *root.named_buffers(path))
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


def _seed_of(key: str) -> int:
    return random.Random(key).getrandbits(63)


def _held(module: nn.Module, stack: Tensor) -> tuple[Sequence[int], int]:
    """The experts of a stack's rows, and how many the layer has."""
    if (dispatch := dispatch_of(module)) is None:
        return range(len(stack)), len(stack)
    return dispatch.part.layout.held, dispatch.part.layout.placement.experts


def _draw_experts(module: Any, key: str, deviation: float) -> None:
    generator = torch.Generator(module.down_proj.device)
    for name, stack in module.named_parameters(recurse=False):
        if name.endswith("_bias"):
            stack.zero_()
            continue
        for matrix, expert in zip(stack, _held(module, stack)[0], strict=True):
            matrix.normal_(0, deviation, generator=generator.manual_seed(_seed_of(f"{key} {name} {expert}")))


def _start_adapter(model: LanguageModel, name: str, factor: Tensor) -> None:
    """PEFT's A holds the values of moekit's in another shape, so their runs have the same losses."""
    if "lora_a" not in name.lower():
        factor.zero_()
        return
    rows, count = _held(model.get_submodule(name.rsplit(".", 2)[0]), factor)
    whole, bound = factor.new_empty((count, *factor.shape[1:])), factor.shape[-1] ** -0.5
    whole.uniform_(-bound, bound, generator=torch.Generator(whole.device).manual_seed(whole.numel()))
    factor.copy_(whole[list(rows)])
