"""The matrices of a model that can take an adapter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moekit import _core
from moekit._lora.factors import SLOTS, Factors, add_linear_term
from moekit._moe import MoE
from moekit._transformers.interface import NAME
from moekit._transformers.layers import layers_of
from moekit._transformers.own_layouts import own_layout
from moekit._transformers.weights import DISPATCH, first_name

_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
# What PEFT, torch.compile and activation checkpointing put into a module's path.
_WRAPPERS = ("base_model.model.", "_orig_mod.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class Site:
    """One projection of a layer's routed experts, or one linear layer."""

    path: str
    module: Any
    slot: str
    """The adapter's name in the module."""
    shape: tuple[int, ...]
    """`[experts, out, in]` or `[out, in]`."""
    device: torch.device
    parameter: str | None = None
    """The stacked weights' name in the module, for experts."""
    transposed: bool = False
    top_k: int | None = None
    switch: Callable[[], None] | None = None

    @property
    def name(self) -> str:
        """As PEFT's config names it."""
        return self.path if self.parameter is None else f"{self.path}.{self.parameter}"

    @property
    def factors(self) -> Factors | None:
        held: Factors | None = self.module._modules.get(self.slot)
        return held

    def check_rank(self, rank: int) -> None:
        if self.parameter is not None and rank > _core.max_adapter_rank:
            raise ValueError(f"the experts' rank can be at most {_core.max_adapter_rank}, got {rank}")

    def attach(self, factors: Factors) -> None:
        """Replaces any adapter that it has."""
        if self.switch is not None:
            self.switch()
        if self.parameter is None and self.factors is None:
            self.module.register_forward_hook(add_linear_term)
        elif hasattr(self.module, "has_gate") and not any(slot in self.module._modules for slot in SLOTS):
            self.module.register_forward_pre_hook(_require_moekit)
        self.module.add_module(self.slot, factors)

    def detach(self) -> None:
        if self.factors is None:
            return
        delattr(self.module, self.slot)
        if any(slot in self.module._modules for slot in SLOTS):
            return
        for hooks in (self.module._forward_hooks, self.module._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if hook in (add_linear_term, _require_moekit)]:
                del hooks[key]


def expert_sites(model: nn.Module) -> list[Site]:
    """Gate and up, then down, for each layer. Raises ValueError if there is none."""
    paths = {module: _plain(path) for path, module in model.named_modules()}
    blocks = [module for module in paths if isinstance(module, MoE)]
    sites = [site for block in blocks for site in _block_sites(block, paths[block.experts])]
    if not blocks:
        sites = list(_transformers_sites(model, paths))
    if not sites:
        raise ValueError(f"this {type(model).__name__} has no MoE layer")
    return sites


def linear_sites(model: nn.Module) -> list[Site]:
    """Routers are left out: they are subclasses, or their weights are read without calling them."""
    in_blocks = {child for block in model.modules() if isinstance(block, MoE) for child in block.children()}
    return [
        Site(_plain(path), module, "lora", (module.out_features, module.in_features), module.weight.device)
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and type(module).__name__.removeprefix("FSDP") in ("Linear", "FP8Linear")
        and module not in in_blocks
        and ".router" not in path
    ]


def usual_type(model: nn.Module) -> torch.dtype:
    return next(
        weight.dtype for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1
    )


def _plain(path: str) -> str:
    for wrapper in _WRAPPERS:
        path = path.replace(wrapper, "")
    return path


def _require_whole(experts: nn.Module, path: str) -> None:
    if DISPATCH in experts.__dict__:
        raise ValueError(
            f"{path} is sharded; add or load adapters before `shard`, and get them with `gather_parameters`"
        )


def _block_sites(block: MoE, path: str) -> Iterator[Site]:
    _require_whole(block.experts, path)
    experts, rows, hidden, inter = block.experts.sizes
    shapes = (experts, rows, hidden), (experts, hidden, inter)
    for slot, parameter, shape in zip(SLOTS, ("w_gate_up", "w_down"), shapes, strict=True):
        yield Site(path, block.experts, slot, shape, block.router.weight.device, parameter, top_k=block.top_k)


def _transformers_sites(model: Any, paths: dict[nn.Module, str]) -> Iterator[Site]:
    for layer in layers_of("model", model):
        module = layer.experts
        _require_whole(module, paths[module])
        if own_layout(module):
            raise NotImplementedError(f"moekit has no adapters for the layout of {type(module).__name__}")
        experts, rows, hidden, inter = layer.sizes
        shapes = (experts, rows, hidden), (experts, hidden, inter)
        top_k = _top_k(getattr(module, "config", None) or getattr(model, "config", None))
        for slot, parameter, shape in zip(SLOTS, (first_name(module), "down_proj"), shapes, strict=True):
            yield Site(
                paths[module],
                module,
                slot,
                shape,
                layer.down.device,
                parameter,
                layer.transposed,
                top_k,
                layer.switch,
            )


def _top_k(config: Any) -> int | None:
    text = None if config is None else config.get_text_config(decoder=True)
    return next((value for key in _TOP_K_KEYS if isinstance(value := getattr(text, key, None), int)), None)


def _require_moekit(module: Any, _inputs: Any) -> None:
    if module.config._experts_implementation != NAME:
        raise NotImplementedError(
            f"these experts have adapters, which {module.config._experts_implementation} would ignore"
        )
