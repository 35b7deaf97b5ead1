"""One rank's part of a layer's experts: copying it out of the whole, and loading it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moekit import _storage
from moekit._quantized_experts import QuantizedExperts
from moekit._quantized_weight import QuantizedWeight
from moekit._storage import Geometry, Tensors
from moekit.parallel._cuts import Cut, Form, plain_cuts, quantized_cuts
from moekit.parallel._layout import Layout

# The entry of a shard's state dict that says which part it is.
_PART = "part"


class Part:
    def __init__(self, whole: nn.Module, form: Form, layout: Layout, target: nn.Module) -> None:
        """Gives `target`, which may be `whole` itself, copies of this rank's part of the tensors.

        `whole` holds either all the experts, or this rank's alone.
        """
        self.layout = layout
        self.cuts = plain_cuts(whole, form, layout)
        experts, present = layout.placement.experts, form.sizes[0]
        rows = layout.held if present == experts else range(present)
        for name, parameter in list(whole.named_parameters()):
            if name in self.cuts:
                owner, _, leaf = name.rpartition(".")
                part = nn.Parameter(self.cuts[name].take(parameter, rows), parameter.requires_grad)
                setattr(target.get_submodule(owner), leaf, part)
        if (quantized := getattr(whole, "quantized", None)) is not None:
            target.quantized = self._cut_quantized(quantized, form, rows)
        for name, cut in self.cuts.items():
            if cut.shape[0] == present:
                self.cuts[name] = replace(cut, shape=(experts, *cut.shape[1:]))
        target._register_state_dict_hook(self._mark)
        target.register_load_state_dict_pre_hook(self._select)

    def term(
        self, experts: Callable[..., Tensor], x: Tensor, seats: Tensor, topk_weights: Tensor, **options: Any
    ) -> Tensor:
        """This rank's term of the layer's sum. `experts` runs the weights that it holds."""
        if self.layout.tp_rank > 0:
            options["b_down"] = None
        return experts(x, self.layout.local_ids(seats), topk_weights, **options)

    def _cut_quantized(self, whole: QuantizedExperts, form: Form, rows: Sequence[int]) -> QuantizedExperts:
        matrices = {}
        for name, (source, geometry, cuts) in quantized_cuts(whole, form, self.layout).items():
            matrices[name] = _cut_weight(getattr(whole, source), geometry, cuts, rows)
            self.cuts.update({f"quantized.{name}.{field}": cut for field, cut in cuts.items()})
        transforms = []
        for name in ("gate_up_input", "down_input"):
            transform = copy.deepcopy(getattr(whole, name))
            for field, tensor in list(transform.named_buffers()) if transform is not None else ():
                setattr(transform, field, self.cuts[f"quantized.{name}.{field}"].take(tensor, rows))
            transforms.append(transform)
        gate_up = (matrices["gate"], matrices["up"]) if "gate" in matrices else matrices["up"]
        return QuantizedExperts(gate_up, matrices["down"], whole.input_format, *transforms)

    def _label(self) -> list[int]:
        return [self.layout.inter.start, self.layout.inter.stop, *self.layout.held]

    def _mark(self, _module: nn.Module, state_dict: dict[str, Any], prefix: str, _metadata: Any) -> None:
        state_dict[prefix + _PART] = torch.tensor(self._label(), device="cpu")

    def _select(self, _module: nn.Module, state_dict: dict[str, Any], prefix: str, *_others: Any) -> None:
        """Takes this part's own state, or the whole layer's. `state_dict` is PyTorch's copy."""
        label = state_dict.pop(prefix + _PART, None)
        if label is None:
            state_dict.update(self._cut_state(state_dict, prefix))
        elif label.tolist() != self._label():
            raise ValueError(
                f"{prefix}{_PART}: this rank holds {_describe(self._label())}, "
                f"but the state dict holds {_describe(label.tolist())}"
            )

    def _cut_state(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        parts = {}
        for name, cut in self.cuts.items():
            if (whole := state_dict.get(prefix + cut.source)) is None:
                continue
            # One input scale may serve all experts. A rank that loaded only its own could not know.
            if "_input." in name and whole.shape == (1, *cut.shape[1:]):
                whole = whole.expand(cut.shape)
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
    whole: QuantizedWeight, geometry: Geometry, cuts: dict[str, Cut], held: Sequence[int]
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
