"""The layers that can be sharded: each `MoE` of a model, or else the experts of a transformers model."""

from typing import Any

from torch import nn

from moekit._moe import MoE
from moekit._quantized_weight import QuantizedWeight
from moekit._transformers.activation import activation_of
from moekit._transformers.interface import NAME
from moekit._transformers.layers import Layer, layers_of
from moekit._transformers.own_layouts import own_layout
from moekit._transformers.stored import holds_fp8_or_fp4
from moekit._transformers.weights import first_name, is_batch_invariant, is_interleaved
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._cuts import Form
from moekit.parallel._dispatch import Dispatch
from moekit.parallel._layout import Layout
from moekit.parallel._parallel_experts import ParallelExperts
from moekit.parallel._part import Part
from moekit.parallel._ranks import Ranks

_SETTINGS = (
    "top_k", "routing", "renormalize", "scale", "groups", "kept_groups", "identity_ids", "weight_on_input",
    "batch_invariant",
)  # fmt: skip


class OwnBlock:
    def __init__(self, block: MoE) -> None:
        self._block = block
        self.experts = block.experts
        self.form = Form(block.experts.sizes)
        self.batch_invariant = block.batch_invariant

    def facts(self, name: str) -> dict[str, object]:
        """What must be the same on every rank. `name` is that of the experts."""
        block, prefix = self._block, name.removesuffix("experts")
        facts: dict[str, object] = {prefix + setting: getattr(block, setting) for setting in _SETTINGS}
        facts |= _contents(prefix, block)
        return facts | {prefix + "selection_bias": block.selection_bias is not None}

    def cut(self, name: str, layout: Layout, ranks: Ranks, exchange: AllGather | AllToAll) -> None:
        self._block.experts = self.experts = ParallelExperts(self.experts, layout, name, ranks, exchange)


class TransformersBlock:
    """Its module stays, so the parameters keep their names and their layout."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.experts = module = layer.experts
        usual = (first_name(module), "down_proj")
        weights = layout.names if (layout := own_layout(module)) else usual
        if len(weights) > 2:
            raise NotImplementedError(f"{layer.path} does not stack its experts, so it cannot be cut")
        if holds_fp8_or_fp4(module):
            raise ValueError(f"{layer.path} has transformers' FP8 weights: call moekit.patch(model) first")
        if any(type(parameter) is not nn.Parameter for parameter in module.parameters()):
            raise NotImplementedError(f"{layer.path} is sharded by another library")
        biases = tuple(f"{name}_bias" for name in usual)
        self.form = Form(layer.sizes, weights, biases, layer.transposed, is_interleaved(module))
        self.batch_invariant = is_batch_invariant(module)

    def facts(self, name: str) -> dict[str, object]:
        settings = {
            f"{name}'s activation": activation_of(self.experts),
            f"{name}.batch_invariant": self.batch_invariant,
        }
        return settings | _contents(f"{name}.", self.experts)

    def cut(self, name: str, layout: Layout, ranks: Ranks, exchange: AllGather | AllToAll) -> None:
        if self._layer.switch:
            self._layer.switch()
        module = self.experts
        Dispatch(name, Part(module, self.form, layout, module), ranks, exchange).attach(module)
        if hasattr(module, "has_gate"):
            module.register_forward_pre_hook(_require_moekit)


Block = OwnBlock | TransformersBlock


def blocks_of(model: nn.Module) -> dict[str, Block]:
    """By the name of each one's experts, as a trace has it."""
    own: dict[str, Block] = {
        f"{path}.experts".lstrip("."): OwnBlock(block)
        for path, block in model.named_modules()
        if isinstance(block, MoE)
    }
    if own:
        return own
    names = {module: name for name, module in model.named_modules()}
    return {names[layer.experts]: TransformersBlock(layer) for layer in layers_of("model", model)}


def _contents(prefix: str, root: nn.Module) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, parameter in root.named_parameters():
        frozen = "" if parameter.requires_grad else ", frozen"
        facts[prefix + name] = f"{parameter.dtype} {list(parameter.shape)}{frozen}"
    for name, module in root.named_modules():
        if isinstance(module, QuantizedWeight):
            has_zero_points = module._tensors.zero_points is not None
            facts[prefix + name] = (module.shape[0], module._geometry, has_zero_points)
        elif name:
            facts[prefix + name] = f"{type(module).__name__}({module.extra_repr()})"
            facts |= {prefix + key: list(t.shape) for key, t in module.named_buffers(name, recurse=False)}
    return facts


def _require_moekit(module: Any, _inputs: Any) -> None:
    if (implementation := module.config._experts_implementation) != NAME:
        raise NotImplementedError(f"these experts are sharded, so {implementation} cannot run them")
