"""`patch(model, format)`."""

import copy
import weakref

import pytest
import torch

import moekit
from plain_torch import row_errors
from tiny_models import FP32_LOGIT_ERROR, count_layers, logits_of, moe_block, tiny_model

pytestmark = pytest.mark.usefixtures("one_thread")


@torch.no_grad()
def round_experts(model, format, **options):
    """Gives the model's own code the weights that `format` can hold, where the scales run along a row."""
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")):
            upright = weight.mT if model.config.model_type in ("gpt_oss", "llama4_text") else weight
            upright.copy_(moekit.quantize(upright, format, **options).dequantize())


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("mixtral", "int4", {"group_size": 32, "zero_points": True}),
        ("gpt_oss", "mxfp4", {}),
        ("nemotron_h", "fp8_channel", {}),
        ("llama4", "int8", {}),
        ("longcat_flash", "mxfp8", {}),
        ("step3p7", "mxfp4", {}),
    ],
)
def test_each_layout_is_quantised(name, format, options, device, layers_run):
    model = tiny_model(name)
    rounded = copy.deepcopy(model)
    round_experts(rounded, format, **options)
    layers = count_layers(model)
    assert moekit.patch(model.to(device), format, **options) == layers
    assert row_errors(logits_of(model), logits_of(rounded)).max() < FP32_LOGIT_ERROR
    assert [f"{format} weights" in layer for layer in layers_run] == [True] * layers
    assert moekit.patch(model) == 0


def test_each_layer_is_freed_before_the_next(monkeypatch):
    model = tiny_model("mixtral")
    originals = [weakref.ref(layer.mlp.experts.gate_up_proj) for layer in model.model.layers]
    alive = []

    def counting(weights, *args, **kwargs):
        if not weights[0].is_meta:
            alive.append(sum(original() is not None for original in originals))
        return moekit.quantize(weights, *args, **kwargs)

    monkeypatch.setattr("moekit._transformers.patch.quantize", counting)
    moekit.patch(model, "nvfp4")
    assert alive == [2, 1]
    assert originals[1]() is None


def test_a_quantised_model_moves_and_reloads(device, tmp_path):
    model, other = (tiny_model("gpt_oss", seed=seed) for seed in (0, 1))
    moekit.patch(model, "nvfp4")
    expected = logits_of(model)
    moekit.patch(other.to(device), "nvfp4")
    other.load_state_dict(model.state_dict())
    for moved in (model.to(device), other):
        assert row_errors(logits_of(moved), expected).max() < FP32_LOGIT_ERROR
    with pytest.raises(NotImplementedError, match="save the state_dict"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "nemotron_h"])
def test_calibration_finds_the_largest_inputs(name, layers_run):
    model = tiny_model(name)
    block = moe_block(model, name)
    x = torch.randn(1, 40, 64)
    # With an identity for the last matrix, the layer's output shows its activations.
    probe = copy.deepcopy(model)
    seen = []
    with pytest.MonkeyPatch.context() as patcher, torch.no_grad():
        patcher.setattr(
            "moekit._transformers.weights.fused_experts",
            lambda *args, **options: seen.append((args, options)) or args[0],
        )
        moekit.patch(probe)
        moe_block(probe, name)(x)
        (rows, first, down, ids, weights, activation), options = seen[0]
        identity = torch.eye(*down.shape[1:]).expand_as(down)
        weights = weights if name == "llama4" else torch.ones_like(weights)
        largest = max(
            moekit.fused_experts(
                rows,
                first,
                identity,
                ids[:, [slot]],
                weights[:, [slot]],
                activation,
                **options | {"b_down": None},
            )
            .abs()
            .max()
            for slot in range(ids.shape[1])
        )

    assert moekit.patch(block, "fp8_tensor", input_format="fp8_static", calibrate=lambda: block(x)) == 1
    torch.testing.assert_close(block.experts.quantized.gate_up_input.scale[0], x.abs().max() / 448)
    torch.testing.assert_close(block.experts.quantized.down_input.scale[0], largest / 448)
    block(x)
    assert layers_run[-1].endswith("fp8_static inputs")


def test_the_input_format_can_be_changed(layers_run):
    model = tiny_model("qwen3_moe")
    moekit.patch(model, "fp8", input_format="fp8_token")
    logits_of(model)
    assert moekit.patch(model, input_format="fp8_block") == 1
    logits_of(model)
    assert [layer.split(", ")[-1] for layer in layers_run] == ["fp8_token inputs", "fp8_block inputs"]
    with pytest.raises(ValueError, match="fp8_static needs scales"):
        moekit.patch(model, input_format="fp8_static")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: its weights are quantised already"):
        moekit.patch(model, "int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp6"}, "unknown weight format 'fp6'"),
        ({"format": "fp8", "group_size": 64}, "group_size is for int8 and int4 only"),
        ({"format": "int8", "input_format": "mxfp8"}, "input_format must be one of plain for int8"),
        ({"format": "nvfp4", "input_format": "nvfp4"}, "input_format nvfp4 needs calibrate"),
        ({"format": "nvfp4", "calibrate": print}, "input_format plain takes no calibrate"),
        ({"zero_points": True}, "need a format"),
        ({"input_format": "fp8_token"}, "needs a format, or experts that are quantised already"),
    ],
)
def test_bad_options_change_nothing(options, message, layers_run):
    model = tiny_model("mixtral")
    with pytest.raises(ValueError, match=f"^patch: .*{message}"):
        moekit.patch(model, **options)
    logits_of(model)
    assert not layers_run


@torch.no_grad()
def test_a_quantised_layer_compiles_whole(layers_run):
    block = moe_block(tiny_model("gpt_oss"), "gpt_oss")
    moekit.patch(block, "mxfp4")
    x = torch.randn(1, 5, 64)
    torch.compiler.reset()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x)[0], block(x)[0])
    assert len(layers_run) == 2
