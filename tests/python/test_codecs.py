"""The scalar codecs against ml_dtypes, bit for bit: every code point, every tie and its neighbours."""

import ml_dtypes
import numpy as np
import pytest
import torch

import moekit

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
BYTES = np.arange(256, dtype=np.uint8)


def probes(largest):
    """Every bf16, which takes in all code points and ties, and the fp32 on each side of it."""
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate((bits - 1, bits, bits + 1)).view(np.float32)
    return values[np.abs(values) <= largest]


def in_rows(values, leaders, width=32):
    """Each row starts with `leaders`, which fix its scale."""
    each = width - len(leaders)
    body = np.pad(values, (0, -len(values) % each)).reshape(-1, each)
    return np.hstack((np.tile(np.float32(leaders), (len(body), 1)), body))


def stored(rows, format, device, **options):
    """The codes, one to a byte, and the scales. With this padding they stay unpacked on a GPU."""
    count = len(rows)
    rows = np.pad(rows, ((0, (5 - count) % 8), (0, 0)))
    tensors = moekit.quantize(torch.from_numpy(rows)[None].to(device), format, **options).state_dict()
    codes = tensors["values"][0, :count].cpu().view(torch.uint8).numpy()
    if codes.shape[1] < rows.shape[1]:
        codes = np.stack((codes & 15, codes >> 4), -1).reshape(count, -1)
    return codes, tensors["scales"][0, :count].cpu()


def decoded(codes, scales, format, device, **options):
    """Each code is a row of its own."""
    values = torch.from_numpy(codes)[None, :, None].to(device)
    if "fp8" in format:
        values = values.view(torch.float8_e4m3fn)
    elif format == "int8":
        values = values.view(torch.int8)
    scales = scales.expand(len(codes))[None, :, None].to(device)
    return (
        moekit.QuantizedWeight(values, scales, format, inputs=1, **options).dequantize().cpu().numpy().ravel()
    )


def assert_same_bits(actual, expected):
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), nan)
    np.testing.assert_array_equal(actual[~nan].view(np.uint32), expected[~nan].view(np.uint32))


def test_every_code_decodes(device):
    one, unit = torch.ones(1), torch.tensor([127], dtype=torch.uint8)
    nibbles = BYTES[:16]
    assert_same_bits(decoded(BYTES, one, "fp8_channel", device), BYTES.view(E4M3).astype(np.float32))
    assert_same_bits(decoded(nibbles, unit, "mxfp4", device), nibbles.view(E2M1).astype(np.float32))
    assert_same_bits(decoded(BYTES, one, "int8", device), BYTES.view(np.int8).astype(np.float32))
    assert_same_bits(
        decoded(nibbles, one, "int4", device), (nibbles ^ 8).view(ml_dtypes.int4).astype(np.float32)
    )
    ones = np.ones(256, E4M3).view(np.uint8)
    assert_same_bits(
        decoded(ones, torch.from_numpy(BYTES), "mxfp8", device), BYTES.view(E8M0).astype(np.float32)
    )


@pytest.mark.parametrize(("format", "dtype", "largest"), [("fp8_channel", E4M3, 448), ("mxfp4", E2M1, 6)])
def test_floats_round_to_nearest_even(device, format, dtype, largest):
    rows = in_rows(probes(largest), [largest])
    codes, _ = stored(rows, format, device)
    np.testing.assert_array_equal(codes, rows.astype(dtype).view(np.uint8))


def test_integers_round_to_nearest_even_and_saturate(device):
    rows = in_rows(probes(127), [127])
    np.testing.assert_array_equal(stored(rows, "int8", device)[0].view(np.int8), np.rint(rows))
    # 7.5 is a tie that rounds to 8, which int4 does not have.
    rows = in_rows(probes(7.5), [7.5])
    expected = np.rint(rows).clip(-8, 7).astype(ml_dtypes.int4).view(np.uint8) & 15 ^ 8
    np.testing.assert_array_equal(stored(rows, "int4", device)[0], expected)


def test_e8m0_is_the_least_power_of_two_that_avoids_saturation(device):
    largest = probes(np.finfo(np.float32).max)
    largest = largest[largest >= 6 * 2.0**-126]
    _, scales = stored(largest[:, None], "mxfp4", device)
    powers = BYTES[:255].view(E8M0).astype(np.float32)
    np.testing.assert_array_equal(scales.numpy().ravel(), np.searchsorted(powers, largest / np.float32(6)))


def through_identity_experts(rows, dtype, weight, input_format):
    """Both GEMMs multiply by the identity, so the result is x as its input format has it."""
    x = torch.from_numpy(rows).to(weight.device, dtype)
    transform = moekit.InputTransform(scale=1.0, device=x.device)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
    options = {"input_format": input_format, "gate_up_input": transform, "down_input": transform}
    y = moekit.fused_experts(
        x, weight, weight, ids, torch.ones(len(x), 1, device=x.device), "identity", **options
    )
    return x.float().cpu().numpy(), y.float().cpu().numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_round_and_saturate_e4m3_inputs(device, dtype):
    eye = torch.eye(32, device=device)[None].to(torch.float8_e4m3fn)
    weight = moekit.QuantizedWeight(eye, torch.ones(1, device=device), "fp8_tensor")
    x, y = through_identity_experts(in_rows(probes(np.inf), []), dtype, weight, "fp8_static")
    # ml_dtypes turns what overflows into NaN.
    np.testing.assert_array_equal(y, x.clip(-448, 448).astype(E4M3).astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_round_and_saturate_e2m1_inputs(device, dtype):
    codes = np.eye(16, dtype=E2M1).view(np.uint8)
    values = torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4)[None].to(device)
    scales = torch.ones(1, 16, 1, device=device).to(torch.float8_e4m3fn)
    weight = moekit.QuantizedWeight(values, scales, "nvfp4", global_scales=torch.ones(1, device=device))
    # The scale of each row is E4M3(6.25 / 6) = 1.
    x, y = through_identity_experts(in_rows(probes(6.25), [6.25], 16), dtype, weight, "nvfp4")
    np.testing.assert_array_equal(y, x.astype(E2M1).astype(np.float32))
