"""Random matrices in each layout, written from its description and with no tool.

Each function takes outputs and inputs, and gives the stored tensors and the weights that they stand for.
"""

import math

import torch

E4M3 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(blocks, shape, block):
    """A value for each weight, from one for each block."""
    rows, columns = (torch.arange(size) // step for size, step in zip(shape, block, strict=True))
    return blocks.float()[rows][:, columns]


def random_scales(shape, block, deviation):
    """For values of that deviation. They keep the sums of unit inputs near 1."""
    counts = [math.ceil(size / step) for size, step in zip(shape, block, strict=True)]
    return torch.empty(counts).uniform_(-1, 1).exp2() / deviation / shape[1] ** 0.5


def exponents_of(scales):
    exponents = scales.log2().round()
    return (exponents + 127).to(torch.uint8), exponents.exp2()


def fp8(shape, block=None, name="weight_scale", scale_shape=None, scale_type=torch.float32):
    block = [step or size for size, step in zip(shape, block or (0, 0), strict=True)]
    values = (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)
    scales = random_scales(shape, block, 100)
    if scale_type in (torch.uint8, torch.float8_e8m0fnu):
        stored, scales = exponents_of(scales)
        stored = stored.view(scale_type)
    else:
        stored = scales = scales.to(scale_type)
    stored = stored if scale_shape is None else stored.reshape(scale_shape(*stored.shape))
    return {"weight": values, name: stored}, values.float() * spread(scales, shape, block)


def fp4_values(shape):
    codes = torch.randint(16, shape)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4_VALUES[codes]


def mxfp4(shape, names=("weight_packed", "weight_scale"), types=(torch.uint8, torch.uint8)):
    packed, values = fp4_values(shape)
    exponents, scales = exponents_of(random_scales(shape, (1, 32), 3))
    tensors = {names[0]: packed.view(types[0]), names[1]: exponents.view(types[1])}
    return tensors, values * spread(scales, shape, (1, 32))


def nvfp4(shape, divides=False, whole=None):
    packed, values = fp4_values(shape)
    whole = torch.empty(()).uniform_(1e-4, 3e-4) if whole is None else whole
    scales = (random_scales(shape, (1, 16), 3) / 2e-4).clamp(max=448).to(E4M3)
    tensors = (
        {"weight_packed": packed, "weight_global_scale": 1 / whole[None]}
        if divides
        else {"weight": packed, "weight_scale_2": whole}
    )
    return tensors | {"weight_scale": scales}, values * spread(scales, shape, (1, 16)) * whole


def words(codes, bits, order=None):
    """Packs each row into int32. A word's fields, lowest first, hold its elements in `order`."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    fields = fields if order is None else fields[..., order]
    return (fields << bits * torch.arange(count)).sum(-1).to(torch.int32)


def integers(shape, bits, group, symmetric, groups_of_inputs=None, scale_type=torch.float16):
    """Unsigned codes, zero points, scales and weights."""
    middle = 1 << bits - 1
    codes = torch.randint(2 * middle, shape)
    scales = random_scales(shape, (1, group), middle).to(scale_type)
    zeros = torch.full(scales.shape, middle) if symmetric else torch.randint(2 * middle, scales.shape)
    index = torch.arange(shape[1]) // group if groups_of_inputs is None else groups_of_inputs
    return codes, zeros, scales, (codes - zeros[:, index]) * scales.float()[:, index]


def shuffled_groups(inputs, group, seed):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // group


def signed_bytes(shape, bits=8, group=None, per_tensor=False):
    codes, _, scales, weight = integers(shape, bits, group or shape[1], True, scale_type=torch.float32)
    values = (codes - (1 << bits - 1)).to(torch.int8)
    if per_tensor:
        return {"weight": values, "weight_scale": scales[0]}, values * scales[0]
    return {"weight": values, "weight_scale": scales}, weight


def pack_quantized(shape, bits=4, group=None, symmetric=True, order_seed=None):
    group = group or shape[1]
    index = None if order_seed is None else shuffled_groups(shape[1], group, order_seed)
    codes, zeros, scales, weight = integers(shape, bits, group, symmetric, index, torch.bfloat16)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    if index is not None:
        tensors["weight_g_idx"] = index.int()
    return tensors, weight


def gptq(shape, bits=4, group=None, symmetric=True, version=1, order_seed=None):
    group = group or shape[1]
    index = (
        torch.arange(shape[1]) // group
        if order_seed is None
        else shuffled_groups(shape[1], group, order_seed)
    )
    codes, zeros, scales, weight = integers(shape, bits, group, symmetric, index)
    # A zero point of 0 borrows from the next field.
    less = {4: 0x11111111, 8: 0x01010101}[bits] if version == 1 else 0
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T, bits) - less,
        "scales": scales.T,
        "g_idx": index.int(),
        "bias": torch.zeros(shape[0], dtype=torch.float16),
    }, weight


def awq(shape, group=64):
    codes, zeros, scales, weight = integers(shape, 4, group, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weight


def modelopt_int4(shape, group=32):
    codes, _, scales, weight = integers(shape, 4, group, True, scale_type=torch.float32)
    nibbles = (codes - 8) & 15
    return {"weight": (nibbles[::2] | nibbles[1::2] << 4).to(torch.uint8), "weight_scale": scales}, weight


def as_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(E4M3).float() * scale


def as_nvfp4(x, scale):
    blocks = x.unflatten(1, (-1, 16))
    steps = as_fp8(blocks.abs().amax(-1, keepdim=True) / 6, scale)
    nearest = ((blocks / steps).nan_to_num()[..., None] - FP4_VALUES).abs().argmin(-1)
    return (FP4_VALUES[nearest] * steps).flatten(1)
