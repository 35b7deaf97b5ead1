"""Rows as E4M3 bytes, followed by an fp32 scale for each 128 of them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 128
_LARGEST = 448.0


def encode(rows: Tensor) -> Tensor:
    blocks = pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = (blocks.abs().amax(2, keepdim=True) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return torch.cat([values.view(torch.uint8).flatten(1), scales.view(torch.uint8).flatten(1)], 1)


def decode(encoded: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    blocks = -(-width // _BLOCK)
    values = encoded[:, : blocks * _BLOCK].view(torch.float8_e4m3fn).float().unflatten(1, (blocks, _BLOCK))
    scales = encoded[:, blocks * _BLOCK :].view(torch.float32)
    return torch.mul(values, scales[:, :, None]).flatten(1)[:, :width].to(dtype).contiguous()
