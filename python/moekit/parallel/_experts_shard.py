"""The weights that one rank holds, and its term of the layer's sum."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from moekit import _storage
from moekit._lora.factors import SLOTS, Factors
from moekit._moe import Experts
from moekit._quantized_experts import QuantizedExperts
from moekit._quantized_weight import QuantizedWeight
from moekit._storage import Geometry, Tensors
from moekit.parallel._cuts import Cut, plain_cuts, quantized_cuts
from moekit.parallel._layout import Layout

# The entry of a shard's state dict that says which part it is.
_PART = "part"


class ExpertsShard(Experts):
    """Copies its part of `whole`, and keeps no reference to the rest."""

    is_shard = True

    def __init__(self, whole: Experts, layout: Layout) -> None:
        nn.Module.__init__(self)
        _, rows, hidden, inter = whole.sizes
        self.activation = whole.activation
        self.sizes = (len(layout.held), rows // inter * len(layout.inter), hidden, len(layout.inter))
        self.layout = layout
        self.cuts = plain_cuts(whole, layout)
        self.b_gate_up = self.b_down = None
        self.quantized = self._cut_quantized(whole)
        for slot in SLOTS:
            if (factors := getattr(whole, slot, None)) is not None:
                self.add_module(slot, Factors(factors.lora_a, factors.lora_b, factors.scale))
        for name, parameter in whole.named_parameters():
            owner, _, leaf = name.rpartition(".")
            part = self.cuts[name].take(parameter, layout.held)
            setattr(self.get_submodule(owner), leaf, nn.Parameter(part, parameter.requires_grad))
        self.train(whole.training)

    @property
    def num_experts(self) -> int:
        return self.layout.placement.experts

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws every expert and keeps its own part, so ranks with one seed hold parts of one layer."""
        place_of = {expert: place for place, expert in enumerate(self.layout.held)}
        for name, parameter in self.named_parameters(recurse=False):
            cut = self.cuts[name]
            bound = (self.layout.whole_inter if name.endswith("down") else self.sizes[2]) ** -0.5
            drawn = parameter.new_empty((1, *cut.shape[1:]))
            for expert in range(self.num_experts):
                drawn.uniform_(-bound, bound)
                if expert in place_of:
                    parameter[place_of[expert]] = cut.take(drawn, [0])[0]

    def partial_sum(self, x: Tensor, seats: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        if self.layout.tp_rank > 0:
            options["b_down"] = None
        return Experts.forward(self, x, self.layout.local_ids(seats), topk_weights, **options)

    def _cut_quantized(self, whole: Experts) -> QuantizedExperts | None:
        if whole.quantized is None:
            return None
        matrices = {}
        for name, (source, geometry, cuts) in quantized_cuts(whole, self.layout).items():
            matrices[name] = _cut_weight(getattr(whole.quantized, source), geometry, cuts, self.layout.held)
            self.cuts.update({f"quantized.{name}.{field}": cut for field, cut in cuts.items()})
        transforms = []
        for name in ("gate_up_input", "down_input"):
            transform = copy.deepcopy(getattr(whole.quantized, name))
            for field, tensor in list(transform.named_buffers()) if transform is not None else ():
                part = self.cuts[f"quantized.{name}.{field}"].take(tensor, self.layout.held)
                setattr(transform, field, part)
            transforms.append(transform)
        gate_up = (matrices["gate"], matrices["up"]) if "gate" in matrices else matrices["up"]
        return QuantizedExperts(gate_up, matrices["down"], whole.quantized.input_format, *transforms)

    def _part(self) -> list[int]:
        return [self.layout.inter.start, self.layout.inter.stop, *self.layout.held]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _PART] = torch.tensor(self._part(), device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Takes this shard's own state, or the whole layer's. `state_dict` is PyTorch's copy."""
        part = state_dict.pop(prefix + _PART, None)
        if part is None:
            state_dict.update(self._cut_state(state_dict, prefix))
        elif part.tolist() != self._part():
            raise ValueError(
                f"{prefix}{_PART}: this rank holds {_describe(self._part())}, "
                f"but the state dict holds {_describe(part.tolist())}"
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _cut_state(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        parts = {}
        for name, cut in self.cuts.items():
            if (whole := state_dict.get(prefix + cut.source)) is None:
                continue
            if whole.shape != cut.shape:
                raise ValueError(
                    f"{prefix}{cut.source} must be the whole layer's {list(cut.shape)}, "
                    f"got {list(whole.shape)}"
                )
            parts[prefix + name] = cut.take(whole, self.layout.held)
        if uncut := [key for key in state_dict if key.startswith(prefix + "quantized.") and key not in parts]:
            raise ValueError(f"{uncut[0]} was not in this layer when it was sharded; quantise it first")
        return parts


def _cut_weight(
    whole: QuantizedWeight, geometry: Geometry, cuts: dict[str, Cut], held: tuple[int, ...]
) -> QuantizedWeight:
    def cut(plain: Tensors) -> Tensors:
        parts: dict[str, Any] = {name: cut.take(getattr(plain, name), [0]) for name, cut in cuts.items()}
        return plain._replace(**parts)

    tensors = _storage.allocate(geometry, len(held), cut(whole._plain_layout()), whole.device)
    if whole.device.type != "meta":
        _storage.fill(geometry, tensors, lambda index: cut(whole._plain_expert(held[index])))
    return QuantizedWeight._of(geometry, tensors)


def _describe(part: list[int]) -> str:
    return f"inter {part[:2]} of experts {part[2:]}"
