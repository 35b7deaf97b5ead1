"""Loads a transformers checkpoint, of whose experts each rank reads only its own.

transformers does the loading, with all its renaming and quantised formats, and is shown a model and a
checkpoint that have no other experts.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn

from moekit._storage import on_behalf_of
from moekit._transformers.interface import NAME
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._blocks import blocks_of
from moekit.parallel._placement import Placement
from moekit.parallel._ranks import Ranks
from moekit.parallel._shard_model import Sharding

# In the name of a tensor that holds one expert alone.
_EXPERT_ID = re.compile(r"(?<=experts\.)\d+(?=\.)")
_NOT_IN_PART = "{} has no experts that can be loaded in part; load it whole, and call shard"


def from_pretrained(
    model_class: Any,
    path: str | os.PathLike[str],
    exchange: AllGather | AllToAll,
    *,
    tp: int = 1,
    placement: Placement | Mapping[str, Placement] | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """`model_class.from_pretrained(path, **options)` and then `shard`, without reading other ranks' experts.

    Every rank of the group calls it. The checkpoint must be in safetensors files.
    """
    from transformers import PreTrainedModel

    load = PreTrainedModel._load_pretrained_model
    placements: dict[str, Placement] = {}

    def load_own(model: Any, _state: Any, files: list[str], settings: Any, *rest: Any, **more: Any) -> Any:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise NotImplementedError(f"{path} is not in safetensors files, which can be read in part")
        stacks = {name: stack for name, module in model.named_modules() if (stack := _stack_of(module))}
        if not stacks:
            raise NotImplementedError(_NOT_IN_PART.format(type(model).__name__))
        counts = {name: min(map(len, stack.values())) for name, stack in stacks.items()}
        shapes = {f"{name}.{leaf}": list(p.shape) for name in stacks for leaf, p in stacks[name].items()}
        placements.update(sharding.placements(model, counts, dict(shapes)))
        own = {name: each.held[sharding.ranks.rank // tp] for name, each in placements.items()}
        own = {name: held for name, held in own.items() if len(held) < counts[name]}
        state = _own_state(model, files, settings.weight_mapping or [], own, counts)
        for name, held in own.items():
            for leaf, whole in stacks[name].items():
                part = nn.Parameter(whole[: len(held)].clone(), whole.requires_grad)
                model.get_submodule(name).register_parameter(leaf, part)
        return load(model, state, files, settings, *rest, **more)

    with on_behalf_of("from_pretrained"):
        sharding = Sharding(Ranks(group), exchange, tp, placement)
        if (given := options.pop("experts_implementation", NAME)) != NAME:
            raise ValueError(f"experts_implementation can only be {NAME}, got {given}")
        with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load_own)):
            model, found = model_class.from_pretrained(
                path, experts_implementation=NAME, output_loading_info=True, **options
            )
        # transformers would draw them at random, and only warn.
        missing = [key for key in found["missing_keys"] if key.rpartition(".")[0] in placements]
        if missing:
            raise ValueError(f"{path} has no {min(missing)}")
        blocks = blocks_of(model)
        if blocks.keys() != placements.keys():
            raise NotImplementedError(_NOT_IN_PART.format(type(model).__name__))
        sharding.cut(model, blocks, placements)
    return model


def _stack_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """The weights, scales and biases of an experts module, in any format; nothing for other modules."""
    parameters = dict(module.named_parameters(recurse=False))
    return parameters if {"down_proj", "down_proj_blocks"} & parameters.keys() else {}


def _own_state(
    model: Any, files: list[str], mapping: list[Any], own: Mapping[str, Sequence[int]], counts: dict[str, int]
) -> dict[str, Tensor]:
    """The checkpoint as it would be with the `own` experts alone. The files are mapped, and not read."""
    from safetensors.torch import load_file
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    expected = model.state_dict()
    state = {}
    for key, tensor in (entry for file in files for entry in load_file(file).items()):
        target, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        name = (key if target not in expected and key in expected else target).rpartition(".")[0]
        if (held := own.get(name)) is None:
            state[key] = tensor
        elif match := _EXPERT_ID.search(key):
            if int(match[0]) in held:
                state[_EXPERT_ID.sub(str(held.index(int(match[0]))), key)] = tensor
        elif tensor.dim() > 0 and len(tensor) >= counts[name]:
            state[key] = tensor.new_empty((len(held), *tensor.shape[1:]))
            for row, expert in enumerate(held):
                state[key][row] = tensor[expert]
        else:
            raise ValueError(f"{key} must hold {counts[name]} experts, but is {list(tensor.shape)}")
    return state
