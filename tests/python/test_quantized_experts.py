"""`fused_experts` and `MoE` on quantised weights."""

import copy

import pytest
import torch

import moekit
from plain_torch import ERROR_LIMITS, assert_rows_close, plain_experts, random_layer, row_errors
from quantized_torch import FORMATS, dequantized, quantized_experts


def quantized_layer(format, device="cpu", dtype=torch.float32, **sizes):
    """A layer, and its twin with the weights that the quantised ones stand for."""
    layer = random_layer(device, dtype, **{"hidden": 256, "inter": 128} | sizes)
    weights = moekit.quantize(layer[1:3], format)
    return (layer.x, *weights, *layer[3:]), (layer.x, *dequantized(*weights), *layer[3:])


def static_scale(input_format, largest, device):
    if input_format not in ("fp8_static", "nvfp4"):
        return None
    return moekit.InputTransform(
        scale=largest / (448 if input_format == "fp8_static" else 448 * 6), device=device
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_format_gives_what_its_weights_stand_for(format, dtype, device):
    layer, twin = quantized_layer(format, device, dtype)
    biases = {
        "b_gate_up": torch.randn(6, 256).to(device, dtype),
        "b_down": torch.randn(6, 256).to(device, dtype),
    }
    assert_rows_close(moekit.fused_experts(*layer, **biases), plain_experts(*twin, **biases))
    assert f"({format} as " in moekit.last_kernel()
    explanation = moekit.explain(*layer, **biases)
    assert explanation.kernel == moekit.last_kernel()
    assert f"{format} weights" in explanation.layer


@pytest.mark.parametrize(
    ("format", "input_format"),
    [
        ("fp8_tensor", "fp8_static"),
        ("fp8_channel", "fp8_token"),
        ("fp8", "fp8_block"),
        ("fp8", "fp8_block_e8m0"),
        ("mxfp8", "mxfp8"),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("int4", "fp8_token"),
    ],
)
def test_inputs_are_quantised_as_asked(format, input_format, device):
    layer, twin = quantized_layer(format, device, torch.bfloat16, tokens=33)
    transforms = [static_scale(input_format, largest, device) for largest in (5, 9)]
    y = moekit.fused_experts(
        *layer, input_format=input_format, gate_up_input=transforms[0], down_input=transforms[1]
    )
    # A sum that falls on the other side of a rounding boundary moves its row by a whole step of the format.
    error = row_errors(y, quantized_experts(*twin, input_format, transforms)).median()
    assert error < ERROR_LIMITS[torch.bfloat16] < row_errors(y, plain_experts(*twin)).median()


@pytest.mark.parametrize("experts", [(), (6,)], ids=["shared", "for each expert"])
def test_input_order_and_pre_scale(experts, device):
    layer, twin = quantized_layer("int4", device, torch.float16)
    transforms = [
        moekit.InputTransform(
            order=torch.rand(*experts, width).argsort(), pre_scale=torch.rand(*experts, width) + 0.5
        ).to(device)
        for width in (256, 128)
    ]
    y = moekit.fused_experts(*layer, gate_up_input=transforms[0], down_input=transforms[1])
    assert_rows_close(y, quantized_experts(*twin, "plain", transforms))


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "int4"])
def test_gate_and_up_in_one_weight(format, device):
    x, w_gate_up, w_down, *routing = random_layer(device, torch.bfloat16, hidden=128, inter=96)
    weights = moekit.quantize(w_gate_up, format), moekit.quantize(w_down, format)
    assert_rows_close(
        moekit.fused_experts(x, *weights, *routing), plain_experts(x, *dequantized(*weights), *routing)
    )


@pytest.mark.gpu
def test_a_packed_weight_that_cannot_be_halved_is_refused():
    x, w_gate_up, w_down, *routing = random_layer("cuda", inter=48)
    with pytest.raises(ValueError, match="pass gate and up as a pair"):
        moekit.fused_experts(
            x, moekit.quantize(w_gate_up, "mxfp4"), moekit.quantize(w_down, "mxfp4"), *routing
        )


def test_every_form_of_the_bias(device):
    layer, twin = quantized_layer("mxfp4", device)
    gate, up = torch.randn(2, 6, 128).to(device)
    expected = plain_experts(*twin, b_gate_up=torch.cat((gate, up), 1))
    assert_rows_close(moekit.fused_experts(*layer, b_gate_up=(gate, up)), expected)
    alternating = torch.stack((gate, up), 2).flatten(1)
    assert_rows_close(moekit.fused_experts(*layer, b_gate_up=alternating, interleaved=True), expected)


def test_the_other_options_apply():
    layer, twin = quantized_layer("int8", gated=False)
    options = {
        "first_expert": 1,
        "identity_ids": range(1),
        "weight_on_input": True,
        "addend": torch.randn(9, 256),
    }
    assert_rows_close(
        moekit.fused_experts(*layer, "relu2", **options), plain_experts(*twin, "relu2", **options)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w_down": torch.zeros(6, 64, 32)}, "the weights must all have one format, got int4, int4, Tensor"),
        ({"w_down": ("int8", 6, 64, 32)}, "the weights must all have one format, got int4, int4, int8"),
        ({"w_down": ("int4", 6, 64, 31)}, r"w_gate_up\[0\] must be \[6, 31, 64\], got \[6, 32, 64\]"),
        ({"w_gate_up": ("int4", 6, 32, 64)}, r"w_gate_up must be \[6, 64, 64\], got \[6, 32, 64\]"),
        ({"x": torch.zeros(9, 63)}, r"x must be \[..., 64\] for w_down, got \[9, 63\]"),
        ({"activation": "relu"}, "w_gate_up must be one tensor, since relu has no gate"),
        ({"transposed": True}, "quantised weights are never transposed"),
        ({"b_gate_up": torch.zeros(6, 32)}, r"b_gate_up must be \[6, 64\], got \[6, 32\]"),
        ({"b_down": torch.zeros(6, 64).half()}, "the down bias must be fp32, got fp16"),
        ({"input_format": "fp8"}, "unknown input format 'fp8'; the input formats are plain, fp8_static"),
        ({"input_format": "nvfp4"}, "input format nvfp4 does not go with int4 weights"),
        ({"input_format": "fp8_static"}, "input format fp8_static needs gate_up_input.scale"),
        ({"down_input": 0.5}, "down_input must be an InputTransform, got a float"),
        (
            {"down_input": moekit.InputTransform(order=torch.arange(64))},
            r"down_input.order must be \[6, 32\], got \[6, 64\]",
        ),
    ],
)
def test_bad_calls_are_refused(change, message):
    layer = random_layer()
    arguments = dict(zip(layer._fields, quantized_layer("int4", hidden=64, inter=32)[0], strict=True))
    for name, value in change.items():
        arguments[name] = (
            moekit.quantize(torch.zeros(value[1:]), value[0]) if isinstance(value, tuple) else value
        )
    with pytest.raises(ValueError, match=f"^fused_experts: {message}"):
        moekit.fused_experts(**arguments)


def test_plain_weights_take_no_input_format():
    with pytest.raises(ValueError, match="need quantised weights"):
        moekit.fused_experts(*random_layer(), input_format="fp8_token")


def test_a_transform_cannot_index_outside_its_row():
    with pytest.raises(ValueError, match="each entry of order must be from 0 to 2"):
        moekit.InputTransform(order=torch.tensor([0, 1, 3]))
    with pytest.raises(ValueError, match="each entry of order must be from 0 to 2"):
        moekit.InputTransform(order=torch.arange(3)).load_state_dict({"order": torch.tensor([[0, -1, 2]])})
    with pytest.raises(ValueError, match="scale must be finite and not negative"):
        moekit.InputTransform(scale=float("nan"))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_call_compiles_whole(format):
    layer, twin = quantized_layer(format)
    torch.compiler.reset()
    assert_rows_close(torch.compile(moekit.fused_experts, fullgraph=True)(*layer), plain_experts(*twin))


def quantized_block(device, dtype=torch.float32):
    moe = moekit.MoE(8, 2, 128, 64, bias=True, shared_inter=48, device=device, dtype=dtype)
    scale = moekit.InputTransform(scale=0.0123, device=device)
    return moe.quantize(
        "int4",
        group_size=32,
        zero_points=True,
        input_format="fp8_static",
        gate_up_input=scale,
        down_input=scale,
    )


@torch.no_grad()
def test_a_block_runs_its_quantised_experts(device, layers_run):
    plain = moekit.MoE(8, 2, 128, 64, bias=True, device=device)
    weights = moekit.quantize((plain.experts.w_gate_up, plain.experts.w_down), "mxfp4")
    blocks = copy.deepcopy(plain).quantize("mxfp4"), copy.deepcopy(plain).set_experts(*weights)
    for parameter, values in zip(plain.experts.parameters(), dequantized(*weights), strict=False):
        parameter.copy_(values)
    x = torch.randn(2, 5, 128).to(device)
    for block in blocks:
        assert "experts.w_down" not in block.state_dict()
        assert_rows_close(block(x), plain(x))
        assert "mxfp4 weights" in layers_run[-2]


@torch.no_grad()
def test_a_block_is_cast_saved_and_loaded(device):
    moe, other = quantized_block(device).bfloat16(), quantized_block("meta", torch.bfloat16)
    assert moe.experts.quantized.down_input.scale.dtype == torch.float32
    other.to_empty(device=device).load_state_dict(moe.state_dict())
    x = torch.randn(5, 128).to(device, torch.bfloat16)
    assert torch.equal(other(x), moe(x))


def test_a_block_refuses_and_keeps_its_weights():
    moe = moekit.MoE(8, 2, 128, 64)
    with pytest.raises(ValueError, match="MoE: input_format must be one of plain for int8, got fp8_token"):
        moe.quantize("int8", input_format="fp8_token")
    with pytest.raises(ValueError, match="MoE: the weights must have the shapes"):
        moe.set_experts(*moekit.quantize(random_layer()[1:3], "int8"))
    with pytest.raises(ValueError, match="MoE: each weight must be a QuantizedWeight"):
        moe.set_experts(moe.experts.w_gate_up, moe.experts.w_down)
    with pytest.raises(ValueError, match="MoE: the experts are int8 already"):
        moe.quantize("int8").quantize("int4")


@torch.no_grad()
def test_a_block_compiles_once_for_any_length(device):
    moe = quantized_block(device)
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 11):
            x = torch.randn(3, tokens, 128).to(device)
            assert_rows_close(compiled(x), moe(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "input_format"), [("fp8", "fp8_block"), ("mxfp4", "plain"), ("int4", "fp8_token")]
)
def test_a_graph_replays_with_other_routings_and_weights(format, input_format):
    # No other test has this size, so the plan is first made during capture.
    layer, _ = quantized_layer(format, "cuda", torch.bfloat16, inter=384)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moekit.fused_experts(*layer, input_format=input_format)
    for _ in range(2):
        layer[3].random_(-1, 6)
        layer[2].load_state_dict(moekit.quantize(torch.randn(layer[2].shape), format).state_dict())
        graph.replay()
        assert torch.equal(y, moekit.fused_experts(*layer, input_format=input_format))
        assert y.abs().max() > 0
