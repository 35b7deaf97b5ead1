"""The quantised formats in plain PyTorch: what stored tensors stand for, and how inputs are rounded."""

import torch

from plain_torch import GATED, exact

FORMATS = ["fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()


def decode(format, values, scales, block, zero_points=None, global_scales=None):
    """In fp64. A `block` size of None spans the matrix."""
    if format == "int4":
        numbers = nibbles(values).double()
    elif format.endswith("fp4"):
        numbers = torch.cat((E2M1, -E2M1))[nibbles(values)]
    else:
        numbers = values.double()

    def spread(grid):
        for dim, size in zip((1, 2), block, strict=True):
            grid = grid.repeat_interleave(size or numbers.shape[dim], dim)
        return grid[:, : numbers.shape[1], : numbers.shape[2]]

    if format == "int4":
        numbers -= 8 if zero_points is None else spread(zero_points)
    numbers *= spread(2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double())
    return numbers if global_scales is None else numbers * global_scales.double()[:, None, None]


def _to_e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _to_e2m1(values):
    distances = (values.abs().clamp(max=6)[..., None] - E2M1).abs()
    # The even codes come first, so that they win a tie.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    return (E2M1[order[distances[..., order].argmin(-1)]] * values.sign()).float()


def rounded_input(x, input_format, static_scale=None):
    if input_format == "plain":
        return exact(x)
    width = x.shape[1]
    size = {"fp8_block": 128, "fp8_block_e8m0": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(
        input_format, width
    )
    blocks = torch.nn.functional.pad(x.float(), (0, -width % size)).unflatten(1, (-1, size))
    four_bit = input_format.endswith("fp4")
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = largest / (6 if four_bit else 448)
    if input_format == "fp8_static":
        scales = torch.full_like(scales, static_scale)
    elif input_format == "nvfp4":
        scales = _to_e4m3(largest / (6 * static_scale)) * static_scale
    elif input_format in ("fp8_block_e8m0", "mxfp8", "mxfp4"):
        scales = scales.double().log2().ceil().exp2().float()
    codes = (_to_e2m1 if four_bit else _to_e4m3)(torch.where(scales > 0, blocks / scales, 0))
    return (codes.double() * scales).flatten(1)[:, :width]


def quantized_experts(x, w_gate_up, w_down, topk_ids, topk_weights, input_format, transforms=(None, None)):
    """SwiGLU experts on dequantised weights. `transforms` are the InputTransform of each GEMM, or None."""

    def prepared(rows, transform, expert):
        parts = {} if transform is None else dict(transform.named_buffers())
        parts = {name: tensor[expert % len(tensor)].cpu() for name, tensor in parts.items()}
        if "order" in parts:
            rows = rows[:, parts["order"].long()]
        if "pre_scale" in parts:
            rows = (rows.float() * parts["pre_scale"].float()).to(x.dtype)
        return rounded_input(rows, input_format, parts.get("scale"))

    y = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(w_down)):
        tokens, slots = torch.where(topk_ids.cpu() == expert)
        sums = prepared(x.cpu()[tokens], transforms[0], expert) @ exact(w_gate_up[expert]).T
        inner = GATED["swiglu"](*sums.chunk(2, 1)).to(x.dtype)
        rows = prepared(inner, transforms[1], expert) @ exact(w_down[expert]).T
        y.index_add_(0, tokens, exact(topk_weights)[tokens, slots, None] * rows)
    return y


def dequantized(w_gate_up, w_down):
    """The plain `(w_gate_up, w_down)` of what `quantize` returned."""
    halves = w_gate_up if isinstance(w_gate_up, tuple) else (w_gate_up,)
    return torch.cat([half.dequantize() for half in halves], 1), w_down.dequantize()
