"""Freezes a model and gives it the recipe's adapters."""

import warnings
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

import moekit
from moekit.train_bench._model import LanguageModel
from moekit.train_bench._recipe import Lora
from moekit.train_bench._text_config import TextConfig

# Routers; the indexer, which gets no gradient; and a weight that Mamba's fused kernel reads directly.
_NEVER = ("lm_head", "*.gate", "*.router", "*.indexer.*", "*.mixer.out_proj")


def add_adapters(model: LanguageModel, config: TextConfig, lora: Lora, on_moekit: bool) -> dict[str, Any]:
    """Returns the arguments that describe them to `moekit.flops`."""
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    linear = [name for name in linear if _is_chosen(name, lora)]
    all_experts = model.experts()
    experts = {name: module for name, module in all_experts.items() if _is_chosen(name, lora)}
    if not linear and not experts:
        raise ValueError("'peft.target_modules' matches no linear module and no experts")
    described: dict[str, Any] = {
        "lora_rank": lora.rank,
        "moe_rank_scaling": lora.moe_rank_scaling,
        "lora_targets": sorted({name.rpartition(".")[2] for name in [*linear, *experts]}),
    }
    expected = moekit.flops(config.fields, **described)["trainable_params"]

    model.requires_grad_(False)
    expert_rank = lora.rank // config.top_k if experts and lora.moe_rank_scaling else lora.rank
    by_peft = {} if on_moekit else experts
    if linear or by_peft:
        _add_with_peft(model, lora, linear, by_peft, expert_rank)
        # On the meta device, PEFT leaves them in fp32.
        for name, module in model.named_modules():
            if name.endswith(("lora_A", "lora_B")):
                module.to(model.lm_head.weight.dtype)
    if on_moekit and experts:
        moekit.add_lora(model.model, expert_rank, lora.alpha, freeze=False)
    added = sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
    if added != expected or 0 < len(experts) < len(all_experts):
        raise NotImplementedError(
            f"the adapters have {added} parameters, but FLOPs can be counted only for the {expected} of all "
            f"the modules named {', '.join(described['lora_targets'])}: 'peft.target_modules' and "
            "'peft.exclude_modules' must treat modules of one name alike"
        )
    return described


def _is_chosen(name: str, lora: Lora) -> bool:
    # A vision-language model has its text model one level down.
    spellings = (name, name.replace("model.", "model.language_model.", 1), name.rpartition(".")[2])

    def matches(patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)

    return matches(lora.targets) and not matches(lora.excluded + _NEVER)


def _add_with_peft(
    model: nn.Module, lora: Lora, linear: list[str], experts: dict[str, nn.Module], expert_rank: int
) -> None:
    import peft

    stacks = [
        f"{path}.{name}"
        for path, module in experts.items()
        for name, tensor in module.named_parameters()
        if tensor.dim() == 3
    ]
    settings: dict[str, Any] = {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": linear,
        "target_parameters": stacks or None,
        "rank_pattern": {".".join(name.split(".")[-2:]): expert_rank for name in stacks},
    }
    with warnings.catch_warnings():
        # Some releases say so of parameters that did get their rank. The caller counts the adapters.
        warnings.filterwarnings("ignore", "The following rank_pattern keys did not match")
        peft.inject_adapter_in_model(peft.LoraConfig(**settings), model)
