"""Builds the text model with transformers, on the meta device."""

import copy
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import moekit
from moekit.train_bench._attention import default_attention
from moekit.train_bench._data import Batch
from moekit.train_bench._recipe import Recipe
from moekit.train_bench._text_config import TextConfig

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# Of the logits' size: the log-probabilities, their gradient and that of the logits.
LOSS_BUFFERS = 3
# transformers builds these with the code of another type.
_BUILT_AS = {"kimi_k2": "deepseek_v3"}


class LanguageModel(nn.Module):
    """transformers' decoder under a head. Some families have no class for the two without a vision tower."""

    def __init__(self, decoder: Any, fp32_loss: bool) -> None:
        super().__init__()
        self.model = decoder
        self.fp32_loss = fp32_loss
        # A pipeline's other stages have no head.
        self.is_last = True
        table = decoder.get_input_embeddings().weight
        self.lm_head = nn.Linear(table.shape[1], table.shape[0], bias=False, dtype=table.dtype)

    def forward(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """The sum of the tokens' losses, as `[1]`. Between a pipeline's stages, `hidden` goes in and out."""
        inputs: dict[str, Any] = {"input_ids": batch.ids, "labels": batch.ids, "use_cache": False}
        if batch.row is not None:
            inputs = batch.row.inputs_for(self.model, batch.ids)
        labels = nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
        if hidden is not None:
            inputs |= {"input_ids": None, "inputs_embeds": hidden}
        states: Tensor = self.model(**inputs).last_hidden_state
        if not self.is_last:
            # The next stage sends a gradient even if this one is frozen.
            return states.contiguous().requires_grad_()
        logits = self.lm_head(states).flatten(0, 1)
        logits = logits.float() if self.fp32_loss else logits
        return (
            nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
            .float()
            .sum(0, keepdim=True)
        )

    def experts(self) -> dict[str, Any]:
        """The modules that hold stacked experts."""
        return {name: module for name, module in self.named_modules() if "down_proj" in module._parameters}


def build_model(
    recipe: Recipe, config: TextConfig, device: torch.device, attention: str | None = None
) -> LanguageModel:
    """`device` is where it will run."""
    settings = _transformers_config(config)
    decoder_class = _decoder_class(settings)
    attention = attention or default_attention(decoder_class, config, recipe.packed, device)
    with torch.device("meta"):
        decoder = decoder_class._from_config(
            settings, dtype=TORCH_DTYPES[recipe.dtype], attn_implementation=attention
        )
        model = LanguageModel(decoder, recipe.fp32_loss)
    if config.fields.get("tie_word_embeddings"):
        model.lm_head.weight = decoder.get_input_embeddings().weight
    built = sum(tensor.numel() for name, tensor in model.named_parameters() if "e_score" not in name)
    if built != (counted := moekit.flops(config.fields)["total_params"]):
        raise NotImplementedError(
            f"transformers {transformers.__version__} builds {built} parameters from this config, but it "
            f"describes {counted}, so its FLOPs would be those of another model"
        )
    for name, module in decoder.named_modules():
        # transformers runs it without a gradient.
        if name.endswith(".indexer"):
            module.requires_grad_(False)
    if recipe.checkpointing:
        # The first is the later name.
        enable = getattr(decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    return model.train()


def use_experts(model: LanguageModel, implementation: str) -> None:
    if not (modules := list(model.experts().values())):
        return
    if implementation == "moekit":
        moekit.patch(model.model)
    elif hasattr(modules[0], "has_gate"):
        model.model.set_experts_implementation(implementation)
    elif implementation != "eager":
        raise NotImplementedError(
            f"in transformers {transformers.__version__}, {type(modules[0]).__name__} has only the experts "
            f"implementation eager, not {implementation}"
        )


def balance_routers(model: LanguageModel, experts: int) -> None:
    """Slot j of token t goes to expert (t·k + j) mod E, with weight 1/k."""
    # Its experts are not called with ids.
    if model.model.config.model_type == "llama4_text":
        raise NotImplementedError("Llama 4's router cannot be balanced: use --router real")

    def rotate(_module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, ids, weights = arguments
        slots = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
        # The product keeps the router in the backward pass, since its FLOPs are counted.
        return x, slots % experts, weights * 0 + 1 / ids.shape[-1]

    for module in model.experts().values():
        module.register_forward_pre_hook(rotate)


def _transformers_config(config: TextConfig) -> Any:
    fields = copy.deepcopy(config.fields)
    published: str = fields.pop("model_type")
    model_type = _BUILT_AS.get(published, published)
    if model_type not in transformers.CONFIG_MAPPING:
        raise NotImplementedError(f"transformers {transformers.__version__} has no model_type '{model_type}'")
    try:
        return transformers.AutoConfig.for_model(model_type, **fields)
    except Exception as error:  # Its checks raise classes of their own.
        raise ValueError(f"transformers refuses the config: {error}") from error


def _decoder_class(settings: Any) -> Any:
    """The class named as the config is, which not every family registers with AutoModel."""
    kind = type(settings)
    module = import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    return getattr(module, kind.__name__.removesuffix("Config") + "Model")
