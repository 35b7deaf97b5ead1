"""Records the experts that a model's tokens choose, for `moekit bench --trace` and for placing them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moekit._atomic_file import replace_file

__all__ = ["Trace", "record"]

_FORMAT_VERSION = 1


@dataclass
class _Layer:
    name: str
    experts: int
    room: int
    calls: list[Tensor] = field(default_factory=list)

    def add(self, ids: Tensor) -> None:
        # A copy that stays on the device, so that recording never waits for it.
        if self.room > 0:
            self.calls.append(ids.reshape(-1, ids.shape[-1])[: self.room].to(torch.int32, copy=True))
            self.room -= len(self.calls[-1])


class Trace:
    """What `record` has seen so far."""

    def __init__(self, layers: list[_Layer]) -> None:
        self._layers = layers

    def ids(self) -> dict[str, Tensor]:
        """The ids, int32 [tokens, top_k] on the CPU, by the name of each MoE layer that ran."""
        return {layer.name: torch.cat(layer.calls).cpu() for layer in self._layers if layer.calls}

    def counts(self) -> dict[str, Tensor]:
        """How many slots chose each expert, int64 [experts] on the CPU, by the names that `ids` has."""
        experts = {layer.name: layer.experts for layer in self._layers}
        return {
            name: ids[(ids >= 0) & (ids < experts[name])].bincount(minlength=experts[name])
            for name, ids in self.ids().items()
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which replaces `path` whole or not at all."""
        from safetensors.torch import save

        ids = self.ids()
        layers = [layer for layer in self._layers if layer.name in ids and len(ids[layer.name])]
        if not layers:
            raise ValueError("the trace is empty: run the model inside the `with` block")
        tensors = {
            "trace_version": torch.tensor([_FORMAT_VERSION], dtype=torch.int32),
            "experts": torch.tensor([layer.experts for layer in layers], dtype=torch.int32),
        }
        for index, layer in enumerate(layers):
            chosen = tensors[f"ids.{index}"] = ids[layer.name]
            if chosen.min() < 0 or chosen.max() >= layer.experts:
                raise ValueError(
                    f"{layer.name} was given ids outside its {layer.experts} experts; "
                    "record a model whose experts are not sharded"
                )
        names = {f"ids.{index}": layer.name for index, layer in enumerate(layers)}
        replace_file(path, save(tensors, metadata=names))


@contextmanager
def record(model: nn.Module, max_tokens: int = 65536) -> Iterator[Trace]:
    """Records the first `max_tokens` tokens of each MoE layer, while the `with` block runs the model.

    The model may use any experts implementation, and its results do not change.
    """
    if max_tokens < 1:
        raise ValueError(f"record: max_tokens must be at least 1, got {max_tokens}")
    layers = []
    with ExitStack() as hooks:
        for name, block in model.named_modules():
            if "experts" in block._modules:
                layer, hook = _watch(f"{name}.experts".lstrip("."), block, max_tokens)
                layers.append(layer)
                hooks.callback(hook.remove)
        if not layers:
            raise ValueError(f"record: {type(model).__name__} has no MoE layer: no module is named `experts`")
        yield Trace(layers)


def _watch(name: str, block: Any, max_tokens: int) -> tuple[_Layer, RemovableHandle]:
    kind = type(block.experts).__name__
    if kind == "LongcatFlashExperts":
        # Only the router's own ids still tell the identity experts from the others.
        layer = _Layer(name, block.router.classifier.out_features, max_tokens)
        return layer, block.router.register_forward_hook(partial(_after_router, layer))
    if not isinstance(getattr(block.experts, "num_experts", None), int):
        raise NotImplementedError(f"record: moekit does not know the layout of {name}, a {kind}")
    layer = _Layer(name, block.experts.num_experts, max_tokens)
    if kind == "Llama4TextExperts":
        return layer, block.router.register_forward_hook(partial(_after_dense_router, layer))
    return layer, block.experts.register_forward_pre_hook(partial(_before_experts, layer), with_kwargs=True)


def _after_router(layer: _Layer, _router: Any, _args: Any, output: tuple[Tensor, ...]) -> None:
    layer.add(next(tensor for tensor in output if not tensor.is_floating_point()))


def _before_experts(layer: _Layer, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise NotImplementedError(f"record: {layer.name} is not called with each token's expert ids")
    layer.add(ids)


def _after_dense_router(layer: _Layer, router: Any, _args: Any, output: tuple[Tensor, Tensor]) -> None:
    """Llama 4 gives every token to every expert, so the ids are found again from the logits."""
    layer.add(output[1].topk(router.top_k, dim=-1).indices)
