"""Chooses transformers' attention, and adds one for packed rows that needs no further package."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moekit._transformers.weights import PACKED_ROW
from moekit.train_bench._text_config import TextConfig

BY_DOCUMENT = "sdpa_by_document"


def default_attention(model_class: Any, config: TextConfig, packed: bool, device: torch.device) -> str:
    needs_mask = config.has("sliding_attention", "chunked_attention", "sparse_mla")
    if model_class._supports_sdpa and packed and not needs_mask:
        return BY_DOCUMENT
    # Of a long packed row's mask, FlexAttention skips the empty blocks. On a CPU it has no backward pass.
    if (
        device.type == "cuda"
        and model_class._supports_flex_attn
        and (packed or not model_class._supports_sdpa)
    ):
        return "flex_attention"
    return "sdpa" if model_class._supports_sdpa else "eager"


def _by_document(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' own SDPA would compute the whole row's square, under a mask."""
    spans = options[PACKED_ROW]._spans()
    documents = zip(*(states.split(spans, 2) for states in (query, key, value)), strict=True)
    outputs = [sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in documents]
    return torch.cat(outputs, 1), None


AttentionInterface.register(BY_DOCUMENT, _by_document)
