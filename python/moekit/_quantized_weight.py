"""One quantised matrix for each expert."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from moekit import _core, _storage
from moekit._exact_buffers import ExactBuffers, apply_to_bits
from moekit._storage import Geometry, Tensors, on_behalf_of
from moekit._tensors import current_stream

_FOUR_BIT = ("mxfp4", "nvfp4", "int4")
_CPU = torch.device("cpu")


class QuantizedWeight(ExactBuffers):
    """Stands for `(value - zero point) · scale · global scale`, as `[experts, out, in]`.

    `quantize` makes one from floats. This constructor takes tensors that are quantised already, and uses them
    in place if the device's fast kernels can. Otherwise it copies them expert by expert, as moving it does.

    Args:
        values: `[experts, out, in]` of float8_e4m3fn or int8, or `[experts, out, ⌈in/2⌉]` bytes with the even
            input in the low nibble.
        scales: `[experts, blocks of outputs, blocks of inputs]`; last dimensions of 1 may be left out.
            E8M0 ones may be uint8.
        format: As for `quantize`.
        block: The outputs and the inputs that share a scale, for fp8, int8 and int4. By default as
            `quantize` has it, or the whole row for integers with one scale for each output.
        block_offset: Where a shard starts within its first block.
        zero_points: uint8, shaped as `scales`, for int4; without them they are 8.
        global_scales: `[experts]`, for nvfp4.
        inputs: The number of inputs, if it is odd and the values have 4 bits.
        device: By default that of `values`.
    """

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        format: str,
        *,
        block: tuple[int, int] | None = None,
        block_offset: tuple[int, int] = (0, 0),
        zero_points: Tensor | None = None,
        global_scales: Tensor | None = None,
        inputs: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        with on_behalf_of("QuantizedWeight"):
            if values.dim() != 3:
                raise ValueError(f"values must be [experts, out, in], got {list(values.shape)}")
            outputs = values.shape[1]
            inputs = values.shape[2] * (2 if format in _FOUR_BIT else 1) if inputs is None else inputs
            _, usual_block = _core.quantized_layout(format, outputs, inputs, 0, False)
            plain = _in_stored_types(format, Tensors(values, scales, zero_points, global_scales))
            if block is None:
                by_output = format == "int4" and (scales.dim() < 3 or scales.shape[2] == 1)
                block = (1, _core.whole) if by_output else usual_block
            geometry = Geometry(
                format, outputs, inputs, _two("block", block), _two("block_offset", block_offset)
            )
            if not values.is_meta:
                geometry.checked(plain)
            self._hold(geometry, _storage.place(geometry, plain, resolve_device(device, values)))

    @classmethod
    def _of(cls, geometry: Geometry, tensors: Tensors) -> "QuantizedWeight":
        weight = cls.__new__(cls)
        weight._hold(geometry, tensors)
        return weight

    def _hold(self, geometry: Geometry, tensors: Tensors) -> None:
        super().__init__()
        self.format = geometry.format
        self._geometry = geometry
        self._replace(tensors)

    def _replace(self, tensors: Tensors) -> None:
        self._buffers.update(tensors._asdict())
        self._packed = tensors.values.dim() == 2
        self._layout = self._geometry.layout(self._packed)

    @property
    def _tensors(self) -> Tensors:
        return Tensors(**cast("dict[str, Tensor]", self._buffers))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self._tensors.values), self._geometry.outputs, self._geometry.inputs))

    @property
    def device(self) -> torch.device:
        return self._tensors.values.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device."""
        return sum(tensor.nbytes for tensor in self.buffers())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that it stands for, on its device."""
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        with on_behalf_of("dequantize"):
            for expert in range(len(result)):
                plain = self._plain_expert(expert).map(lambda tensor: tensor.to(result.device))
                self._geometry.checked(plain).dequantize_into(
                    result[expert : expert + 1], current_stream(result), torch.get_num_threads()
                )
        return result

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}" + (", packed" if self._packed else "")

    def _plain_expert(self, expert: int) -> Tensors:
        part = self._tensors.expert(expert)
        return _storage.unpack(self._geometry, part) if self._packed else part

    def _plain_layout(self) -> Tensors:
        """The plain tensors, on the meta device."""
        held = self._tensors.map(lambda tensor: tensor.to("meta"))
        return _storage.plain_like(self._geometry, held) if self._packed else held

    def _copied_to(self, device: torch.device) -> Tensors:
        result = _storage.allocate(self._geometry, self.shape[0], self._plain_layout(), device)
        if "meta" not in (device.type, self.device.type):
            _storage.fill(self._geometry, result, self._plain_expert)
        return result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        device = apply_to_bits(fn, torch.empty(0, dtype=torch.uint8, device=self.device)).device
        with on_behalf_of(f"moving {self.format} weights to {device}"):
            if device != self.device and self._packed != bool(self._geometry.packed_bytes(device)):
                self._replace(self._copied_to(device))
            else:
                super()._apply(fn)
        return self

    # A state dict holds the plain layout, which every device and every release can load.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain = self._copied_to(_CPU) if self._packed else self._tensors
        destination.update({prefix + name: t for name, t in plain._asdict().items() if t is not None})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        wanted = {prefix + name: t for name, t in self._plain_layout()._asdict().items() if t is not None}
        missing = [key for key in wanted if key not in state_dict]
        unexpected = [key for key in state_dict if key.startswith(prefix) and key not in wanted]
        errors = [
            f"{key} must be {want.dtype} {list(want.shape)} for these {self.format} weights, "
            f"got {got.dtype} {list(got.shape)}"
            for key, want in wanted.items()
            if ((got := state_dict.get(key, want)).dtype, got.shape) != (want.dtype, want.shape)
        ]
        missing_keys += missing
        unexpected_keys += unexpected
        error_msgs += errors
        # Values are nothing without their own scales, so none loads unless all do.
        if missing or unexpected or errors:
            return
        plain = Tensors(
            state_dict[prefix + "values"], *(state_dict.get(prefix + n) for n in Tensors._fields[1:])
        )
        with on_behalf_of(prefix + "values"):
            if local_metadata.get("assign_to_params_buffers"):
                self._replace(_storage.place(self._geometry, plain, plain.values.device))
            elif self.device.type != "meta":
                _storage.fill(self._geometry, self._tensors, plain.expert)
            else:
                raise ValueError("these weights are on the meta device; use to_empty first, or assign=True")


def resolve_device(device: torch.device | str | None, default: Tensor) -> torch.device:
    """With its index, so that it equals a tensor's."""
    return default.device if device is None else torch.empty(0, device=device).device


def _two(name: str, numbers: tuple[int, int]) -> tuple[int, int]:
    if len(numbers) != 2 or not all(isinstance(n, int) and 0 <= n <= _core.whole for n in numbers):
        raise ValueError(f"{name} must be two integers from 0 to {_core.whole}, got {numbers}")
    return numbers[0], numbers[1]


def _in_stored_types(format: str, given: Tensors) -> Tensors:
    values, scales, zero_points, global_scales = given.map(Tensor.detach)
    assert scales is not None
    if format in _FOUR_BIT and values.dtype in (torch.int8, torch.float4_e2m1fn_x2):
        values = values.view(torch.uint8)
    if format.startswith("fp8") and scales.is_floating_point():
        scales = scales.float()
    elif scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)

    def as_grid(tensor: Tensor) -> Tensor:
        return tensor[(..., *[None] * (3 - tensor.dim()))]

    return Tensors(
        values, as_grid(scales), None if zero_points is None else as_grid(zero_points), global_scales
    )
