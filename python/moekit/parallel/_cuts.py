"""How each tensor of a layer's experts is cut down to one rank's part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moekit import _core
from moekit._lora.factors import SLOTS
from moekit._quantized_experts import QuantizedExperts
from moekit._quantized_weight import QuantizedWeight
from moekit._storage import Geometry
from moekit.parallel._layout import Layout


class Form(NamedTuple):
    """How a module holds a layer's experts. The defaults are those of `MoE`."""

    sizes: tuple[int, int, int, int]
    """The experts, the rows of gate and up, hidden and inter."""
    weights: tuple[str, ...] = ("w_gate_up", "w_down")
    biases: tuple[str, ...] = ("b_gate_up", "b_down")
    transposed: bool = False
    interleaved: bool = False

    def holds(self, name: str) -> bool:
        """Whether a parameter is part of the experts. A norm after them, for instance, is not."""
        return name in (*self.weights, *self.biases) or name.startswith(SLOTS)


@dataclass(frozen=True)
class Cut:
    source: str
    """The whole tensor's name in the experts' state dict."""
    shape: tuple[int, ...]
    """The whole tensor's. It starts with the experts, or with 1 if one row serves them all."""
    dim: int = 0
    runs: tuple[range, ...] = ()
    """What is kept along `dim`. With none, each tensor-parallel rank holds an expert's whole tensor."""

    def take(self, whole: Tensor, experts: Sequence[int]) -> Tensor:
        """A copy, which reads no more of `whole` than it keeps."""
        pieces = self._pieces(whole.detach())
        shape = list(whole.shape)
        shape[self.dim] = sum(piece.shape[self.dim] for piece in pieces)
        rows = [0] if self.shape[0] == 1 else experts
        part = whole.new_empty((len(rows), *shape[1:]))
        if not whole.is_meta:
            for piece, place in zip(pieces, self._places(part), strict=True):
                for row, expert in enumerate(rows):
                    place[row] = piece[expert]
        return part

    def put(self, whole: Tensor, experts: Sequence[int], part: Tensor) -> None:
        """The reverse of `take`."""
        for piece, place in zip(self._pieces(whole), self._places(part), strict=True):
            piece[list(experts)] = place.to(whole.dtype)

    def _pieces(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.dim, run.start, len(run)) for run in self.runs] or [whole]

    def _places(self, part: Tensor) -> Sequence[Tensor]:
        return part.split([len(run) for run in self.runs], self.dim) if self.runs else [part]


def plain_cuts(whole: nn.Module, form: Form, layout: Layout) -> dict[str, Cut]:
    """For the parameters and the input transforms, by name."""
    rows, columns = _gate_up_rows(form, layout), (layout.inter,)
    if form.interleaved:
        rows = (range(2 * layout.inter.start, 2 * layout.inter.stop),)
    along_inter = {
        form.weights[0]: (2 if form.transposed else 1, rows),
        form.biases[0]: (1, rows),
        "gate_up_lora.lora_b": (1, rows),
        form.weights[1]: (1 if form.transposed else 2, columns),
        "down_lora.lora_a": (2, columns),
        "quantized.down_input.pre_scale": (1, columns),
    }
    tensors: dict[str, Tensor] = {name: p for name, p in whole.named_parameters() if form.holds(name)}
    for name in ("gate_up_input", "down_input"):
        if (transform := getattr(getattr(whole, "quantized", None), name, None)) is not None:
            tensors.update(transform.named_buffers(f"quantized.{name}", remove_duplicate=False))
    if layout.tp == 1:
        along_inter = {}
    elif "quantized.down_input.order" in tensors:
        raise NotImplementedError("down_input has an order, which mixes all of inter, so tp must be 1")
    return {name: Cut(name, tuple(t.shape), *along_inter.get(name, (0, ()))) for name, t in tensors.items()}


def quantized_cuts(
    whole: QuantizedExperts, form: Form, layout: Layout
) -> dict[str, tuple[str, Geometry, dict[str, Cut]]]:
    """For each quantised matrix of the shard: the one that it comes from, its geometry, and its tensors."""
    rows = _gate_up_rows(form, layout)
    parts: dict[str, tuple[str, int, range | None]]
    if layout.tp == 1:
        parts = {name: (name, 0, None) for name in ("gate", "up", "down")}
    elif whole.gate is None and len(rows) == 2:
        # Each half may start at another place in its block of scales, so they become a pair.
        parts = {"gate": ("up", 1, rows[0]), "up": ("up", 1, rows[1]), "down": ("down", 2, layout.inter)}
    else:
        parts = {"gate": ("gate", 1, rows[0]), "up": ("up", 1, rows[0]), "down": ("down", 2, layout.inter)}
    return {
        name: (source, *_cut_matrix(weight, f"quantized.{source}.", dim, run))
        for name, (source, dim, run) in parts.items()
        if (weight := getattr(whole, source)) is not None
    }


def _gate_up_rows(form: Form, layout: Layout) -> tuple[range, ...]:
    _, rows, _, inter = form.sizes
    return tuple(range(half + layout.inter.start, half + layout.inter.stop) for half in range(0, rows, inter))


def _cut_matrix(
    weight: QuantizedWeight, prefix: str, dim: int, run: range | None
) -> tuple[Geometry, dict[str, Cut]]:
    """A shard that starts within a block keeps that block's scale, so no value is rounded again."""
    geometry, plain = weight._geometry, weight._plain_layout()
    runs: dict[str, range] = {}
    if run is not None:
        sizes, offsets = [geometry.outputs, geometry.inputs], list(geometry.block_offset)
        block, start = geometry.block[dim - 1], run.start + offsets[dim - 1]
        sizes[dim - 1], offsets[dim - 1] = len(run), 0 if block == _core.whole else start % block
        geometry = Geometry(geometry.format, sizes[0], sizes[1], geometry.block, (offsets[0], offsets[1]))
        per_byte = 2 if dim == 2 and plain.values.dtype == torch.uint8 else 1
        runs["values"] = range(run.start // per_byte, -(-run.stop // per_byte))
        runs["scales"] = runs["zero_points"] = range(start // block, -(-(start + len(run)) // block))
    return geometry, {
        name: Cut(prefix + name, tuple(tensor.shape), *((dim, (runs[name],)) if name in runs else (0, ())))
        for name, tensor in plain._asdict().items()
        if tensor is not None
    }
