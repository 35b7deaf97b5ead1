"""A module whose buffers move with their owner, but are never cast with it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class ExactBuffers(nn.Module):
    """`model.bfloat16()` would round fp32 scales, and turn FP8 values into bf16 ones."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ExactBuffers":
        for name, tensor in self._buffers.items():
            if tensor is not None:
                self._buffers[name] = apply_to_bits(fn, tensor)
        return self


def apply_to_bits(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])
    result = fn(bits)
    if result.dtype != bits.dtype:
        raise ValueError(f"quantised weights and their scales cannot be cast to {result.dtype}")
    return result.view(tensor.dtype)
