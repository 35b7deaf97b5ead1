"""Reads the experts modules whose weights came quantised from a checkpoint."""

import math
from typing import Any

import torch
from torch import Tensor

from moekit._input_transform import InputTransform
from moekit._quantized_experts import QuantizedExperts
from moekit._quantized_weight import QuantizedWeight
from moekit._transformers.weights import first_name


def holds_fp8_or_fp4(module: Any) -> bool:
    """It is one of transformers' FP8Experts."""
    return "down_proj_scale_inv" in module._parameters and module.down_proj.itemsize == 1


def read_fp8_experts(module: Any) -> QuantizedExperts:
    def weight(values: Tensor, scales: Tensor) -> QuantizedWeight:
        if values.dtype == torch.float8_e4m3fn:
            return fp8_weight(values, scales, module.block_size)
        return QuantizedWeight(values, _as_e8m0(scales), "mxfp4")

    first = first_name(module)
    values, scales = getattr(module, first), getattr(module, f"{first}_scale_inv")
    w_gate_up: Any
    if module.has_gate and _halves_have_own_scales(module, values, scales):
        scales = scales if scales.dim() == 3 else scales.reshape(len(values), -1)
        w_gate_up = tuple(map(weight, values.chunk(2, 1), scales.chunk(2, 1)))
    else:
        w_gate_up = weight(values, scales)
    down = weight(module.down_proj, module.down_proj_scale_inv)
    if module.activation_scheme != "static":
        return QuantizedExperts(w_gate_up, down, _dynamic_input_format(module))
    inputs = (
        _static_scale(getattr(module, f"{name}_activation_scale")) for name in ("gate_up_proj", "down_proj")
    )
    return QuantizedExperts(w_gate_up, down, "fp8_static", *inputs)


def read_mxfp4_experts(module: Any) -> QuantizedExperts:
    gate_up, down = (
        (getattr(module, f"{name}_blocks").flatten(2), getattr(module, f"{name}_scales"))
        for name in ("gate_up_proj", "down_proj")
    )
    return mxfp4_experts(gate_up, down)


def mxfp4_experts(gate_up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]) -> QuantizedExperts:
    """From gpt-oss's values and scales, whose rows alternate between gate and up, and are not transposed."""

    def weight(stored: tuple[Tensor, Tensor], rows: slice) -> QuantizedWeight:
        values, scales = (tensor[:, rows].contiguous() for tensor in stored)
        return QuantizedWeight(values, scales, "mxfp4")

    halves = weight(gate_up, slice(0, None, 2)), weight(gate_up, slice(1, None, 2))
    return QuantizedExperts(halves, weight(down, slice(None)))


def fp8_weight(values: Tensor, scales: Tensor, block: tuple[int, int] | None) -> QuantizedWeight:
    if block is None:
        return QuantizedWeight(values, scales.reshape(-1), "fp8_tensor")
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if tuple(block) == (1, 32) and scales.dtype == torch.float8_e8m0fnu:
        return QuantizedWeight(values, scales, "mxfp8")
    return QuantizedWeight(values, scales, "fp8", block=(block[0], block[1]))


def _halves_have_own_scales(module: Any, values: Tensor, scales: Tensor) -> bool:
    if values.dtype != torch.float8_e4m3fn or hasattr(module, "_moekit_grid_for_each_half"):
        return True
    if module.block_size is None:
        return scales.numel() == 2 * len(values)
    # transformers 5.17 loads two grids without our help, and only their size shows it.
    return bool(scales.shape[1] > math.ceil(values.shape[1] / module.block_size[0]))


def _as_e8m0(scales: Tensor) -> Tensor:
    if scales.itemsize == 1:
        return scales
    powers = scales.detach().to(torch.float8_e8m0fnu)
    if not torch.equal(powers.to(scales.dtype), scales):
        raise NotImplementedError("moekit cannot run FP4 experts whose scales are not powers of two")
    return powers


def _dynamic_input_format(module: Any) -> str:
    if module.block_size is None:
        return "fp8_token"
    powers_of_two = module.down_proj_scale_inv.itemsize == 1
    if module.block_size[1] == 128:
        return "fp8_block_e8m0" if powers_of_two else "fp8_block"
    # moekit has no input format for other blocks.
    return "mxfp8" if powers_of_two and tuple(module.block_size) == (1, 32) else "plain"


def _static_scale(scales: Tensor) -> InputTransform:
    # Gate and up share their input, so if each brings a scale, the larger must serve.
    scales = torch.atleast_1d(scales.detach())
    scales = scales.reshape(len(scales), -1).amax(1)
    # With one scale for all, the kernels quantise each token once.
    return InputTransform(scale=scales[:1] if (scales == scales[0]).all() else scales)
