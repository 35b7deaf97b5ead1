"""What is done to a GEMM's input before it meets quantised weights."""

from typing import Any

import torch
from torch import Tensor

from moekit._exact_buffers import ExactBuffers


class InputTransform(ExactBuffers):
    """Applied in this order. Each tensor has a first dimension of experts, or none to serve them all.

    Args:
        order: `[experts, in]`, integers: the weights' i-th column meets input `order[i]` (GPTQ).
        pre_scale: `[experts, in]`, by column of the weights: multiplies the input (AWQ).
        scale: `[experts]` or a number: the scale of the input formats `fp8_static` and `nvfp4`.
        device: By default that of the first tensor given.
    """

    order: Tensor | None
    pre_scale: Tensor | None
    scale: Tensor | None

    def __init__(
        self,
        *,
        order: Tensor | None = None,
        pre_scale: Tensor | None = None,
        scale: Tensor | float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if device is None:
            device = next((t.device for t in (order, pre_scale, scale) if isinstance(t, Tensor)), None)
        if order is not None:
            _check_order(order)
            order = torch.atleast_2d(order).to(device, torch.int32)
        if pre_scale is not None:
            if pre_scale.dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise ValueError(
                    f"InputTransform: pre_scale must be fp32, fp16 or bf16, got {pre_scale.dtype}"
                )
            pre_scale = torch.atleast_2d(pre_scale.detach()).to(device)
        self.register_buffer("order", order)
        self.register_buffer("pre_scale", pre_scale)
        self.register_buffer("scale", None if scale is None else _checked_scale(scale, device))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (order := state_dict.get(prefix + "order")) is not None:
            _check_order(order)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _checked_scale(given: Tensor | float, device: torch.device | str | None) -> Tensor:
    scale: Tensor = torch.atleast_1d(torch.as_tensor(given, dtype=torch.float32, device=device).detach())
    if not scale.is_meta and not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"InputTransform: scale must be finite and not negative, got {given}")
    return scale


def _check_order(order: Tensor) -> None:
    """The kernels trust it as an index."""
    if order.dtype not in (torch.int32, torch.int64) or order.dim() not in (1, 2):
        raise ValueError(
            "InputTransform: order must be int32 or int64 [experts, in], "
            f"got {order.dtype} {list(order.shape)}"
        )
    inputs = order.shape[-1]
    if not order.is_meta and ((order < 0) | (order >= inputs)).any():
        raise ValueError(f"InputTransform: each entry of order must be from 0 to {inputs - 1}")
