"""Cuts a model into pipeline stages. Each runs transformers' forward pass, and skips the others' layers."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from moekit.train_bench._model import LanguageModel

_Module = TypeVar("_Module", bound=nn.Module)


def stage_of(whole: LanguageModel, layers: range) -> LanguageModel:
    """It shares its modules with `whole`, under the same names."""
    stage, decoder = _twin(whole), _twin(whole.model)
    stage.model = decoder
    decoder.layers = nn.ModuleList(
        layer if index in layers else _Skipped(layer) for index, layer in enumerate(decoder.layers)
    )
    stage.is_last = layers.stop == len(decoder.layers)
    table = decoder.get_input_embeddings()
    for name, child in list(decoder.named_children()):
        is_final_norm = child not in (table, decoder.layers) and any(True for _ in child.parameters())
        if (child is table and layers.start > 0) or (is_final_norm and not stage.is_last):
            decoder.add_module(name, nn.Identity())
    if not stage.is_last:
        del stage.lm_head
    return stage


def _twin(module: _Module) -> _Module:
    """Its children and hooks can be changed without changing those of `module`."""
    twin = copy.copy(module)
    twin.__dict__.update(
        {name: copy.copy(v) for name, v in vars(module).items() if isinstance(v, dict | set)}
    )
    return twin


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        # Some decoders ask a layer for its kind, to choose its mask.
        self.__dict__.update({name: value for name, value in vars(layer).items() if isinstance(value, str)})

    def forward(self, hidden_states: Tensor, *_args: Any, **options: Any) -> Any:
        # GLM-5's layers also hand on the keys that their indexer chose.
        return (hidden_states, None) if "prev_topk_indices" in options else hidden_states
