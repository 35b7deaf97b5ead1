"""What a run trains, and how."""

from dataclasses import dataclass
from typing import Any

import torch

import moekit
from moekit.train_bench._lora import add_adapters
from moekit.train_bench._model import LanguageModel, balance_routers, build_model, use_experts
from moekit.train_bench._recipe import Recipe
from moekit.train_bench._text_config import TextConfig


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: TextConfig
    # On the meta device, until `distribute` gives this rank its part.
    model: LanguageModel
    experts_implementation: str
    # The arguments of `moekit.flops` that describe the adapters.
    adapters: dict[str, Any]

    def count(self, **arguments: Any) -> dict[str, Any]:
        return moekit.flops(self.config.fields, **self.adapters, **arguments)

    @property
    def attention(self) -> str:
        return str(self.model.model.config._attn_implementation)

    @property
    def workload(self) -> str:
        """All that decides a step's work. `moekit compare` matches runs by it."""
        recipe, config, counts = self.recipe, self.config, self.count()
        training = "full training"
        if recipe.lora is not None:
            training = f"LoRA of rank {recipe.lora.rank} with {counts['trainable_params']:,} parameters"
        experts = f", top-{config.top_k} of {config.experts} experts" if config.experts else ""
        return (
            f"{counts['model_type']}, {len(config.layers)} layers{experts}, {counts['total_params']:,} "
            f"parameters; {training}; {recipe.global_batch} {'packed ' * recipe.packed}rows of "
            f"{recipe.seq_len} tokens"
        )


def prepare(
    recipe: Recipe,
    config: TextConfig,
    device: torch.device,
    experts_implementation: str,
    attention: str | None,
) -> Job:
    model = build_model(recipe, config, device, attention)
    use_experts(model, experts_implementation)
    if recipe.balanced_router:
        balance_routers(model, config.experts)
    adapters = {}
    if recipe.lora is not None:
        with torch.device("meta"):
            adapters = add_adapters(model, config, recipe.lora, experts_implementation == "moekit")
    return Job(recipe, config, model, experts_implementation, adapters)
