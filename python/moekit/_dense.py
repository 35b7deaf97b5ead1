"""The dense steps of a batch-invariant `MoE`, which give a token the same bits in any batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moekit import _core
from moekit._operator import define
from moekit._tensors import current_stream, with_adjacent_columns


def invariant_linear(layer: nn.Linear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums in fp32, and rounds once to `dtype`."""
    bias = None if layer.bias is None else layer.bias.detach()
    y = _linear(x.detach().reshape(-1, x.shape[-1]), layer.weight.detach(), bias, dtype)
    y = y.view(*x.shape[:-1], layer.out_features)
    return _with_gradient(y, layer, x, fp32_linear)


def invariant_rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    y = _rms_norm(x.detach().reshape(-1, x.shape[-1]), layer.weight.detach(), layer.eps)
    return _with_gradient(y.view(x.shape), layer, x, nn.RMSNorm.forward)


def fp32_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """PyTorch's product, in fp32. Logits rounded to 16 bits would tie often, and change the choice."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return nn.functional.linear(
            x.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )


def _with_gradient(y: Tensor, layer: nn.Module, x: Tensor, twin: Callable[[Any, Tensor], Tensor]) -> Tensor:
    """Keeps the bits of `y`, and gives it the gradient of `twin(layer, x)`."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *layer.parameters()))):
        return y
    plain = twin(layer, x)
    return y - (plain.detach() - plain).to(y.dtype)


def _linear_output(x: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _linear_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = _linear_output(x, weight, dtype)
    _core.linear(with_adjacent_columns(x), weight, bias, y, current_stream(x), torch.get_num_threads())
    return y


def _rms_norm_kernel(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    y = x.new_empty(x.shape)
    _core.rms_norm(with_adjacent_columns(x), weight, y, epsilon, current_stream(x), torch.get_num_threads())
    return y


_linear = define(
    "invariant_linear",
    "(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor",
    _linear_kernel,
    _linear_output,
)
_rms_norm = define(
    "invariant_rms_norm",
    "(Tensor x, Tensor weight, float epsilon) -> Tensor",
    _rms_norm_kernel,
    lambda x, **_: x.new_empty(x.shape),
)
