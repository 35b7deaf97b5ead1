"""`quantize`, and a QuantizedWeight's life: built, moved, saved and loaded."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit
from plain_torch import random_layer
from quantized_torch import FORMATS, decode

BLOCKS = {
    "fp8": (128, 128),
    "fp8_tensor": (None, None),
    "fp8_channel": (1, None),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
    "int8": (1, None),
    "int4": (1, 128),
}
# The most that rounding moves a weight, as a share of the largest: half the widest step. An MX scale may be
# twice what the block needs, and a scale that is itself rounded may clip the largest weight.
WORST_ERRORS = dict.fromkeys(FORMATS[:4], 1 / 16) | {
    "mxfp4": 1 / 4,
    "nvfp4": 1 / 5,
    "int8": 1 / 250,
    "int4": 1 / 7,
}


def stored_tensors(weight):
    return {name: tensor.cpu() for name, tensor in weight.state_dict().items()}


def assert_same(first, second):
    assert torch.equal(first.dequantize().cpu(), second.dequantize().cpu())


@pytest.mark.parametrize("format", FORMATS)
def test_the_stored_tensors_stand_for_the_weights(format, device):
    plain = torch.randn(3, 136, 200).to(device, torch.bfloat16)
    weight = moekit.quantize(plain, format)
    assert (weight.format, weight.shape, weight.device) == (format, plain.shape, plain.device)
    values = weight.dequantize().cpu()
    expected = decode(format, block=BLOCKS[format], **stored_tensors(weight))
    torch.testing.assert_close(values, expected.float(), rtol=2e-7, atol=0)
    assert (values - plain.cpu()).abs().max() <= WORST_ERRORS[format] * plain.abs().max().item()
    assert weight.dequantize(torch.float16).dtype == torch.float16


@pytest.mark.parametrize(("group_size", "groups"), [(32, 7), (128, 2), (-1, 1)])
def test_groups_and_zero_points(group_size, groups, device):
    plain = torch.rand(2, 16, 200).to(device)
    symmetric = moekit.quantize(plain, "int4", group_size=group_size)
    fitted = moekit.quantize(plain, "int4", group_size=group_size, zero_points=True)
    stored = stored_tensors(fitted)
    assert stored["scales"].shape == stored["zero_points"].shape == (2, 16, groups)
    expected = decode("int4", block=(1, None if group_size < 0 else group_size), **stored)
    assert torch.equal(fitted.dequantize().cpu(), expected.float())
    assert (fitted.dequantize() - plain).norm() < 0.7 * (symmetric.dequantize() - plain).norm()


@given(st.sampled_from(FORMATS), st.integers(1, 3), st.integers(1, 140), st.integers(1, 140))
def test_any_size_is_rebuilt_from_its_tensors(format, experts, outputs, inputs):
    weight = moekit.quantize(torch.randn(experts, outputs, inputs), format)
    rebuilt = moekit.QuantizedWeight(format=format, inputs=inputs, **weight.state_dict())
    assert_same(rebuilt, weight)
    assert rebuilt.state_dict()["values"].data_ptr() == weight.state_dict()["values"].data_ptr()


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_each_layout_gives_gate_and_up_their_own_scales(format):
    _, w_gate_up, w_down, _, _ = random_layer()
    gate, up = w_gate_up.chunk(2, 1)
    up *= 100
    interleaved = torch.stack((gate, up), 2).flatten(1, 2)
    for (ours_gate, ours_up), down in [
        moekit.quantize((w_gate_up, w_down), format),
        moekit.quantize(((gate, up), w_down), format),
        moekit.quantize((interleaved.mT, w_down.mT), format, transposed=True, interleaved=True),
    ]:
        for ours, plain in [(ours_gate, gate), (ours_up, up), (down, w_down)]:
            assert_same(ours, moekit.quantize(plain, format))
    assert_same(moekit.quantize((up, w_down), format)[0], moekit.quantize(up, format))


def test_tensors_as_checkpoints_hold_them(device):
    values = torch.randn(2, 16, 64).to(torch.float8_e4m3fn)
    codes = torch.randint(256, (2, 16, 32), dtype=torch.uint8)
    powers = torch.randint(120, 130, (2, 16, 2), dtype=torch.uint8)
    e8m0 = powers.view(torch.float8_e8m0fnu)
    by_row = torch.rand(2, 16).half()

    def check(expected, *tensors, **options):
        weight = moekit.QuantizedWeight(*tensors, device=device, **options)
        assert weight.device.type == device
        assert torch.equal(weight.dequantize().cpu(), expected.float())

    check(values.double() * by_row[:, :1, None], values, by_row[:, 0], "fp8_tensor")
    check(values.double() * by_row[..., None], values.mT.contiguous().mT, by_row, "fp8_channel")
    check(decode("fp8", values, powers[:, :2], (8, 32)), values, e8m0[:, :2], "fp8", block=(8, 32))
    shard = decode("fp8", values, powers[:, :2], (8, 32))[:, 3:, 20:]
    check(shard, values[:, 3:, 20:], e8m0[:, :2], "fp8", block=(8, 32), block_offset=(3, 20))
    check(decode("mxfp4", codes, powers, (1, 32)), codes.view(torch.int8), e8m0, "mxfp4")
    check(decode("mxfp4", codes, powers, (1, 32))[:, 1::2], codes[:, 1::2], powers[:, 1::2], "mxfp4")
    check(decode("int4", codes, by_row[..., None], (1, None)), codes, by_row, "int4")


@pytest.mark.parametrize("format", FORMATS)
def test_casts_and_copies_change_nothing(format, device):
    weight = moekit.quantize(torch.randn(2, 32, 64).to(device), format)
    for twin in (copy.deepcopy(weight).bfloat16(), copy.deepcopy(weight).float()):
        assert_same(twin, weight)
        assert twin.nbytes == weight.nbytes


def test_it_can_be_pickled():
    weight = moekit.quantize(torch.randn(2, 32, 64), "int4")
    assert_same(pickle.loads(pickle.dumps(weight)), weight)


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_loads_on_any_device(format, device, tmp_path):
    def quantized(where):
        return moekit.quantize(torch.randn(2, 32, 64).to(where), format, zero_points=format == "int4")

    weight = quantized(device)
    safetensors.torch.save_file(weight.state_dict(), tmp_path / "saved")
    for other in (quantized("cpu"), quantized(device), quantized("meta").to_empty(device=device)):
        other.load_state_dict(safetensors.torch.load_file(tmp_path / "saved"))
        assert_same(other, weight)
    assigned = quantized("meta")
    assigned.load_state_dict(safetensors.torch.load_file(tmp_path / "saved", device=device), assign=True)
    assert_same(assigned, weight)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"format": "mxfp4"}, r"scales must be torch.bfloat16 \[2, 32, 2\] for these int4 weights"),
        ({"format": "int4", "group_size": 32, "zero_points": True}, "Unexpected key.*zero_points"),
    ],
)
def test_a_state_dict_of_another_format_is_refused_whole(other, message):
    weight = moekit.quantize(torch.randn(2, 32, 64), "int4", group_size=32)
    before = copy.deepcopy(weight)
    with pytest.raises(RuntimeError, match=message):
        weight.load_state_dict(moekit.quantize(torch.randn(2, 32, 64), **other).state_dict())
    assert_same(weight, before)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_every_way_to_the_gpu_and_back_gives_the_same_weights(format):
    plain = torch.randn(3, 72, 200)
    host = moekit.quantize(plain, format)
    for weight in (
        moekit.quantize(plain.cuda(), format),
        moekit.quantize(plain, format, device="cuda"),
        copy.deepcopy(host).cuda(),
    ):
        assert ("packed" in repr(weight)) == format.endswith("4")
        assert_same(weight, host)
        assert_same(weight.cpu(), host)
        assert "packed" not in repr(weight)


@pytest.mark.gpu
def test_every_nvfp4_scale_survives_packing():
    codes = torch.randint(256, (1, 128, 16), dtype=torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8).view(1, 128, 2)
    scales = scales.masked_fill(scales % 128 == 127, 0).view(torch.float8_e4m3fn)
    host = moekit.QuantizedWeight(codes, scales, "nvfp4", global_scales=torch.tensor([0.3]))
    assert_same(copy.deepcopy(host).cuda(), host)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "int4"])
def test_peak_memory_stays_near_the_result(format):
    plain = random_layer("cuda", torch.bfloat16, experts=8, hidden=512, inter=256)[1:3]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (gate, up), down = moekit.quantize(plain, format)
    assert torch.cuda.max_memory_allocated() - before < 1.2 * (gate.nbytes + up.nbytes + down.nbytes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "fp4"}, "unknown weight format 'fp4'; the formats are .*mxfp4"),
        ({"format": "bf16"}, "the format must be a quantised one, got bf16"),
        ({"group_size": 48}, "group_size must be a multiple of 32"),
        ({"group_size": 0}, "group_size must be a multiple of 32, or -1, got 0"),
        ({"format": "fp8", "zero_points": True}, "zero_points is for int4 only"),
        ({"interleaved": True}, "interleaved needs a layer's"),
        ({"weights": torch.zeros(4, 8)}, r"weights must be \[experts, out, in\], got \[4, 8\]"),
        ({"weights": torch.zeros(1, 4, 8).double()}, "weights must be fp32, fp16 or bf16, got torch.float64"),
        ({"weights": (torch.zeros(1, 4, 8),) * 3}, "weights must be a tensor, or a layer's"),
        ({"weights": (torch.zeros(1, 4, 8),) * 2}, r"w_gate_up must be \[1, 16, 4\].*got \[1, 4, 8\]"),
        ({"weights": torch.zeros(1, 4, 8, device="meta"), "device": "cpu"}, "on the meta device"),
    ],
)
def test_quantize_refuses(change, message):
    with pytest.raises(ValueError, match=f"^quantize: .*{message}"):
        moekit.quantize(**{"weights": torch.zeros(1, 4, 8), "format": "int4"} | change)


def test_a_weight_that_is_not_finite_is_named(device):
    weights = random_layer(device)[1:3]
    weights[0][4, 40, 0] = torch.inf
    with pytest.raises(ValueError, match="quantize: up: expert 4: the weight must be finite"):
        moekit.quantize(weights, "mxfp4")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": torch.ones(2, 4, 3)}, r"scales must be \[2, 4, 2\], got \[2, 4, 3\]"),
        ({"values": torch.zeros(2, 4, 128, dtype=torch.int32)}, "values must be uint8, got int32"),
        ({"values": torch.zeros(4, 128, dtype=torch.uint8)}, r"values must be \[experts, out, in\]"),
        ({"global_scales": torch.ones(2)}, "int4 weights do not take global_scales"),
        ({"block": (1, 0)}, "blocks from 1 to"),
        ({"block": (1, 2**40)}, "block must be two integers"),
        ({"inputs": 300}, r"values must be \[2, 4, 150\]"),
    ],
)
def test_the_constructor_refuses(change, message):
    tensors = {"values": torch.zeros(2, 4, 128, dtype=torch.uint8), "scales": torch.ones(2, 4, 2)}
    with pytest.raises(ValueError, match=f"^QuantizedWeight: .*{message}"):
        moekit.QuantizedWeight(format="int4", **tensors | change)
