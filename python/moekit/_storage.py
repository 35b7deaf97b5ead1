"""The tensors of quantised matrices, and how they get into the layout that a device reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from moekit import _core
from moekit._tensors import current_stream

_TYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


class Tensors(NamedTuple):
    """Each has the experts as its first dimension."""

    values: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    global_scales: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tensors":
        return Tensors(function(self.values), *(None if t is None else function(t) for t in self[1:]))

    def expert(self, index: int) -> "Tensors":
        return self.map(lambda tensor: tensor[index : index + 1])


class Geometry(NamedTuple):
    format: str
    outputs: int
    inputs: int
    block: tuple[int, int]
    block_offset: tuple[int, int] = (0, 0)

    def layout(self, packed: bool) -> tuple[int, ...]:
        return (self.outputs, self.inputs, *self.block, *self.block_offset, int(packed))

    def checked(self, plain: Tensors) -> _core.PlainMatrices:
        return _core.PlainMatrices(self.format, self.layout(False), *plain)

    def packed_bytes(self, device: torch.device) -> int:
        """Of one expert, or 0 if that device reads the plain layout."""
        return _core.gpu_packed_bytes(self.format, self.outputs, self.inputs) if device.type == "cuda" else 0


@contextmanager
def on_behalf_of(subject: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"{subject}: {error}") from None


def empty_expert(
    format: str,
    outputs: int,
    inputs: int,
    device: torch.device,
    group_size: int = 0,
    zero_points: bool = False,
) -> tuple[Geometry, Tensors]:
    """What the quantiser writes for one expert."""
    layouts, block = _core.quantized_layout(format, outputs, inputs, group_size, zero_points)
    values, *others = (
        layout and torch.empty(layout[1], dtype=_TYPES[layout[0]], device=device) for layout in layouts
    )
    assert values is not None
    return Geometry(format, outputs, inputs, block), Tensors(values, *others)


def allocate(geometry: Geometry, experts: int, like: Tensors, device: torch.device) -> Tensors:
    """Room on `device` for matrices whose plain tensors are `like` these."""
    if size := geometry.packed_bytes(device):
        # Packed FP4 values hold their scales.
        scales = like.scales if geometry.format == "int4" else None
        like = like._replace(values=like.values.new_empty((0, size)), scales=scales)
    return like.map(lambda tensor: tensor.new_empty((experts, *tensor.shape[1:]), device=device))


def fill(geometry: Geometry, destination: Tensors, plain_expert: Callable[[int], Tensors]) -> None:
    """Asks for the experts one at a time, so that no more than one matrix is ever held twice."""
    device = destination.values.device
    packed = destination.values.dim() == 2
    for expert in range(len(destination.values)):
        with on_behalf_of(f"expert {expert}"):
            source, target = plain_expert(expert), destination.expert(expert)
            if packed:
                source = source.map(lambda tensor: tensor.to(device))
                geometry.checked(source).pack_into(target.values, current_stream(target.values))
            for part, place in zip(source[packed:], target[packed:], strict=True):
                if part is not None and place is not None:
                    place.copy_(part)


def place(geometry: Geometry, plain: Tensors, device: torch.device) -> Tensors:
    """`plain` itself if the device's fast kernels read it as it lies, and otherwise a copy that they do."""
    values = plain.values
    if values.device == device and values.stride(2) == 1 and not geometry.packed_bytes(device):
        return plain
    result = allocate(geometry, len(values), plain, device)
    if not values.is_meta:
        fill(geometry, result, plain.expert)
    return result


def unpack(geometry: Geometry, packed: Tensors) -> Tensors:
    """One expert's plain tensors, on the CPU."""
    packed = packed.map(Tensor.cpu)
    plain = plain_like(geometry, packed)
    geometry.checked(plain).unpack_from(packed.values, torch.get_num_threads())
    return plain


def plain_like(geometry: Geometry, packed: Tensors) -> Tensors:
    """`packed`, with room in place of the tensors that packing merged."""
    values = packed.values
    _, usual = empty_expert(geometry.format, geometry.outputs, geometry.inputs, torch.device("meta"))
    room = usual.map(lambda tensor: tensor.new_empty((len(values), *tensor.shape[1:]), device=values.device))
    return packed._replace(values=room.values, scales=room.scales if packed.scales is None else packed.scales)
