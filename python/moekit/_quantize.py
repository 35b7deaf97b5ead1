"""Rounds weights to a quantised format."""

from functools import partial
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor

from moekit import _core, _storage
from moekit._quantized_weight import QuantizedWeight, resolve_device
from moekit._storage import Tensors, on_behalf_of
from moekit._tensors import current_stream

QuantizedGateUp: TypeAlias = QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight]
LayerWeights: TypeAlias = tuple[Tensor | tuple[Tensor, Tensor], Tensor]


@overload
def quantize(weights: Tensor, format: str, **options: Any) -> QuantizedWeight: ...
@overload
def quantize(
    weights: LayerWeights, format: str, **options: Any
) -> tuple[QuantizedGateUp, QuantizedWeight]: ...
def quantize(  # type: ignore[misc]
    weights: Tensor | LayerWeights,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    transposed: bool = False,
    interleaved: bool = False,
    device: torch.device | str | None = None,
) -> QuantizedWeight | tuple[QuantizedGateUp, QuantizedWeight]:
    """Rounds to nearest, one expert at a time, and packs the result for its device.

    Args:
        weights: A layer's `(w_gate_up, w_down)` as `fused_experts` takes them, for which this returns
            those two arguments; gate and up become a pair, with scales of their own. Or one tensor,
            `[experts, out, in]`.
        format: `fp8` (blocks), `fp8_tensor`, `fp8_channel`, `mxfp8`, `mxfp4`, `nvfp4`, `int8` or `int4`.
        group_size: For int8 and int4, the inputs that share a scale: a multiple of 32, or -1 for all of them.
            By default 128 for int4 and -1 for int8.
        zero_points: For int4, fits each group's range with a zero point of its own.
        transposed: The weights are stored `[experts, in, out]`. The result never is.
        interleaved: The gate has the even rows of `w_gate_up`, and up the odd ones.
        device: Of the result; by default that of the weights.
    """
    with on_behalf_of("quantize"):
        if group_size is not None and group_size < 1 and group_size != -1:
            raise ValueError(f"group_size must be a multiple of 32, or -1, got {group_size}")
        group = _core.whole if group_size == -1 else group_size or 0
        rounded = partial(_rounded, format=format, group_size=group, zero_points=zero_points, device=device)
        if isinstance(weights, Tensor):
            if interleaved:
                raise ValueError("interleaved needs a layer's (w_gate_up, w_down), got one tensor")
            return rounded(_upright("weights", weights, transposed))
        results = []
        for name, matrices in _projections(weights, transposed, interleaved).items():
            with on_behalf_of(name):
                results.append(rounded(matrices))
        return (results[0], results[1]) if len(results) == 3 else results[0], results[-1]


def _upright(name: str, weights: Any, transposed: bool) -> Tensor:
    if not isinstance(weights, Tensor):
        raise ValueError(f"{name} must be a tensor, got a {type(weights).__name__}")
    if weights.dim() != 3:
        raise ValueError(f"{name} must be [experts, out, in], got {list(weights.shape)}")
    if weights.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{name} must be fp32, fp16 or bf16, got {weights.dtype}")
    return weights.detach().mT if transposed else weights.detach()


def _projections(weights: Any, transposed: bool, interleaved: bool) -> dict[str, Tensor]:
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        raise ValueError("weights must be a tensor, or a layer's (w_gate_up, w_down)")
    down = _upright("w_down", weights[1], transposed)
    experts, hidden, inter = down.shape
    given = weights[0] if isinstance(weights[0], tuple) else (weights[0],)
    parts = [_upright("w_gate_up", part, transposed) for part in given]
    shapes = [list(part.shape) for part in parts]
    half, both = [experts, inter, hidden], [experts, 2 * inter, hidden]
    if shapes == [both]:
        parts = list(parts[0].unflatten(1, (inter, 2)).unbind(2) if interleaved else parts[0].chunk(2, 1))
    elif shapes not in ([half], [half, half]):
        raise ValueError(
            f"w_gate_up must be {both}, or one or two of {half}, as [experts, out, in] beside a w_down of "
            f"{list(down.shape)}, got {' and '.join(map(str, shapes))}"
        )
    elif interleaved:
        raise ValueError("interleaved needs a w_gate_up that holds both the gate and the up projection")
    return dict(zip(("gate", "up")[-len(parts) :], parts, strict=True)) | {"down": down}


def _rounded(
    weights: Tensor, format: str, group_size: int, zero_points: bool, device: torch.device | str | None
) -> QuantizedWeight:
    experts, outputs, inputs = weights.shape
    geometry, scratch = _storage.empty_expert(
        format, outputs, inputs, weights.device, group_size, zero_points
    )
    result = _storage.allocate(geometry, experts, scratch, resolve_device(device, weights))

    def round_expert(expert: int) -> Tensors:
        geometry.checked(scratch).quantize_from(
            weights[expert : expert + 1].resolve_neg(),
            current_stream(weights),
            torch.get_num_threads(),
        )
        return scratch

    if weights.is_meta and not result.values.is_meta:
        raise ValueError("the weights are on the meta device, so they have no values to quantise")
    if not result.values.is_meta:
        _storage.fill(geometry, result, round_expert)
    return QuantizedWeight._of(geometry, result)
