"""FP8 and MXFP4 checkpoints, loaded by transformers."""

import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moekit
from plain_torch import ERROR_LIMITS, row_errors
from plain_training import assert_gradients_close, trained_gradients
from quantized_torch import decode, dequantized, quantized_experts
from tiny_models import FP32_LOGIT_ERROR, count_layers, logits_of, moe_block, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def rewrite(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def random_fp4(*shape):
    """Codes and E8M0 scales for `shape`, at about the size of a tiny model's weights."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(121, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


@dataclass
class Fp8Scheme:
    format: str
    input_format: str
    block: tuple | None = (128, 128)
    e8m0: bool = False
    inter: int = 128
    fused: bool = False

    def encode(self, weight, expert):
        """The values, the scales and what they stand for."""
        if expert and self.format == "mxfp4":
            codes, scales = random_fp4(*weight.shape)
            plain = decode("mxfp4", codes[None], scales[None], (1, 32))
            return codes.view(torch.int8), scales.view(torch.float8_e8m0fnu), plain[0].float()
        block = self.block or weight.shape
        grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
        scales = weight.std() / 64 * (0.5 + torch.rand(grid))
        scales = scales.to(torch.float8_e8m0fnu) if self.e8m0 else scales
        values = (64 * weight / weight.std()).clamp(-448, 448).to(torch.float8_e4m3fn)
        plain = decode("fp8", values[None], scales[None], block)
        return values, scales if self.block or expert else scales.squeeze(), plain[0].float()

    def write(self, folder):
        """Writes the checkpoint, and returns the plain model that it stands for."""
        tiny_model("qwen3_moe", moe_intermediate_size=self.inter, num_experts=4).save_pretrained(
            folder, save_original_format=not self.fused
        )
        plain = load_file(folder / "model.safetensors")
        stored = dict(plain)
        static = self.input_format == "fp8_static"
        for name in [name for name in plain if name.endswith("_proj.weight")]:
            expert = ".experts." in name
            stored[name], stored[f"{name}_scale_inv"], plain[name] = self.encode(plain[name], expert)
            if static and not expert:
                stored[name.replace("weight", "activation_scale")] = torch.tensor(0.02)
        for name in [name for name in plain if name.endswith("_proj")]:
            parts = zip(*(self.encode(matrix, True) for matrix in plain[name]), strict=True)
            stored[name], stored[f"{name}_scale_inv"], plain[name] = map(torch.stack, parts)
        if static:
            prefix = "model.layers.1.mlp.experts"
            stored[f"{prefix}.gate_up_proj_activation_scale"] = torch.full((4,), 0.01)
            stored[f"{prefix}.down_proj_activation_scale"] = torch.tensor([0.2, 0.3, 0.4, 0.5])
        rewrite(folder, plain)
        model = load(folder, experts_implementation="eager")
        model.load_state_dict(
            {name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True
        )
        experts = {"expert_dtype": "fp4"} if self.format == "mxfp4" else {}
        settings = {
            "quant_method": "fp8",
            "weight_block_size": self.block,
            "activation_scheme": "static" if static else "dynamic",
            "scale_fmt": "ue8m0" if self.e8m0 else "float",
        }
        rewrite(folder, stored, quantization_config=settings | experts, **experts)
        return model


SCHEMES = {
    "blocks": Fp8Scheme("fp8", "fp8_block"),
    "partial blocks": Fp8Scheme("fp8", "fp8_block", inter=192),
    "nearly whole blocks": Fp8Scheme("fp8", "fp8_block", inter=224),
    "one grid over gate and up": Fp8Scheme("fp8", "fp8_block", inter=224, fused=True),
    "e8m0 scales": Fp8Scheme("fp8", "fp8_block_e8m0", e8m0=True),
    "other blocks": Fp8Scheme("fp8", "plain", block=(64, 64)),
    "per tensor": Fp8Scheme("fp8_tensor", "fp8_token", block=None),
    "static": Fp8Scheme("fp8_tensor", "fp8_static", block=None),
    "mxfp8": Fp8Scheme("mxfp8", "mxfp8", block=(1, 32), e8m0=True),
    "fp4 experts": Fp8Scheme("mxfp4", "fp8_block_e8m0", e8m0=True),
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_an_fp8_checkpoint_runs_as_it_is_stored(scheme, device, tmp_path, layers_run):
    plain = scheme.write(tmp_path)
    model = load(tmp_path, experts_implementation="moekit").to(device)
    experts, plain_experts = (moe_block(each, "qwen3_moe").experts for each in (model, plain))
    held = experts.quantized
    weights = dequantized(held.up if scheme.fused else (held.gate, held.up), held.down)
    assert torch.equal(weights[0].cpu(), plain_experts.gate_up_proj)
    assert not list(experts.parameters())

    x, ids, routing = torch.randn(33, 64), torch.randint(4, (33, 2)), torch.rand(33, 2)
    y = experts(x.to(device), ids.to(device), routing.to(device))
    inputs = "" if scheme.input_format == "plain" else f", {scheme.input_format} inputs"
    assert layers_run[0].endswith(f"{scheme.format} weights, fp32 io{inputs}")
    assert f"({scheme.format} as " in moekit.last_kernel()
    transforms = (None, None)
    if scheme.input_format == "fp8_static":
        transforms = [moekit.InputTransform(scale=scale) for scale in (0.01, [0.2, 0.3, 0.4, 0.5])]
    expected = quantized_experts(x, *weights, ids, routing, scheme.input_format, transforms)
    assert row_errors(y, expected).median() < ERROR_LIMITS[torch.bfloat16]

    assert moekit.patch(model, input_format="plain") == bool(inputs)
    assert row_errors(logits_of(model), logits_of(plain)).max() < FP32_LOGIT_ERROR


def loaded_as_on_a_gpu(folder, monkeypatch):
    """transformers' own FP8 modules. Only their experts can run here."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    return load(folder)


@torch.no_grad()
def test_an_fp8_model_that_is_loaded_already(device, tmp_path, monkeypatch, layers_run):
    SCHEMES["blocks"].write(tmp_path)
    x = torch.randn(1, 9, 64).to(device)
    expected = moe_block(load(tmp_path, experts_implementation="moekit"), "qwen3_moe").to(device)(x)
    model = loaded_as_on_a_gpu(tmp_path, monkeypatch).to(device)
    block = moe_block(model, "qwen3_moe")
    address = block.experts.down_proj.data_ptr()

    model.set_experts_implementation("moekit")
    assert torch.equal(block(x), expected)
    assert block.experts.down_proj.data_ptr() == address
    assert moekit.patch(model) == 1
    assert torch.equal(block(x), expected)
    assert block.experts.quantized.down.values.data_ptr() == address
    assert ["fp8 weights" in layer for layer in layers_run] == [True] * 3


def write_gpt_oss(folder, not_converted=(), **overrides):
    """Writes an MXFP4 checkpoint, and returns the plain model that it stands for."""
    model = tiny_model("gpt_oss", intermediate_size=96, **overrides)
    model.save_pretrained(folder)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj") and name.rpartition(".")[0] not in not_converted:
            codes, scales = random_fp4(*stored.pop(name).mT.shape)
            stored |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
            weight.copy_(decode("mxfp4", codes, scales, (1, 32)).mT)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head", *not_converted]
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return model


@pytest.mark.parametrize("placement", ["to", "device_map"])
def test_gpt_oss_stays_in_mxfp4(placement, device, tmp_path, layers_run):
    plain = write_gpt_oss(tmp_path)
    if placement == "to":
        model = load(tmp_path, experts_implementation="moekit").to(device)
    else:
        pytest.importorskip("accelerate")
        model = load(tmp_path, experts_implementation="moekit", device_map=device)
    assert row_errors(logits_of(model), logits_of(plain)).max() < FP32_LOGIT_ERROR
    assert ["mxfp4 weights" in layer for layer in layers_run] == [True] * count_layers(model)
    assert "(mxfp4 as " in moekit.last_kernel()
    assert [name for name, _ in moe_block(model, "gpt_oss").experts.named_parameters()] == [
        "gate_up_proj_bias",
        "down_proj_bias",
    ]


@pytest.mark.parametrize("write", [write_gpt_oss, SCHEMES["blocks"].write], ids=["mxfp4", "fp8"])
def test_adapters_train_over_a_checkpoint_as_over_its_plain_twin(write, device, tmp_path):
    plain = write(tmp_path).to(device)
    model = load(tmp_path, experts_implementation="moekit").to(device)
    moekit.patch(model, input_format="plain")
    ids = token_ids(24).to(device)
    for each in (model, plain):
        torch.manual_seed(1)
        moekit.add_lora(each, 4, target_modules=["q_proj"])
        each(input_ids=ids, labels=ids).loss.backward()
    assert any(gradient.any() for gradient in trained_gradients(model).values())
    assert_gradients_close(trained_gradients(model), trained_gradients(plain), 10 * FP32_LOGIT_ERROR)
    transformers.trainer_utils.validate_quantization_for_training(model)


def test_gpt_oss_generates_in_bf16(device, tmp_path, layers_run):
    write_gpt_oss(tmp_path)
    model = load(tmp_path, experts_implementation="moekit", dtype=torch.bfloat16).to(device)
    model.generate(torch.tensor([[5, 6, 7]], device=device), min_new_tokens=3, max_new_tokens=3)
    assert [layer.endswith("mxfp4 weights, bf16 io") for layer in layers_run] == [True] * 6
    with pytest.raises(NotImplementedError, match="save the state_dict"):
        model.save_pretrained(tmp_path / "again")


def test_a_layer_that_the_checkpoint_left_plain(tmp_path, layers_run):
    plain = write_gpt_oss(tmp_path, not_converted=["model.layers.0.mlp.experts"])
    model = load(tmp_path, experts_implementation="moekit")
    assert row_errors(logits_of(model), logits_of(plain)).max() < FP32_LOGIT_ERROR
    assert ["mxfp4" in layer for layer in layers_run] == [False, True]


def test_asking_to_dequantise_still_does(tmp_path, layers_run):
    plain = write_gpt_oss(tmp_path)
    settings = transformers.Mxfp4Config(dequantize=True)
    model = load(tmp_path, experts_implementation="moekit", quantization_config=settings).float()
    assert row_errors(logits_of(model), logits_of(plain)).max() < FP32_LOGIT_ERROR
    assert [layer[-4:] for layer in layers_run] == ["fp32"] * 2


def test_a_missing_mxfp4_tensor_is_named(tmp_path):
    write_gpt_oss(tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del stored["model.layers.1.mlp.experts.down_proj_scales"]
    rewrite(tmp_path, stored)
    with pytest.raises(ValueError, match=r"has no model\.layers\.1\.mlp\.experts\.down_proj_scales"):
        load(tmp_path, experts_implementation="moekit")


def test_offloading_is_refused(tmp_path):
    pytest.importorskip("accelerate")
    write_gpt_oss(tmp_path)
    with pytest.raises(NotImplementedError, match="offloaded"):
        load(tmp_path, experts_implementation="moekit", device_map={"model": "cpu", "lm_head": "disk"})


def rearranged(stored):
    """As a tensor of the Triton kernels that transformers fetches, in a layout that pads and reverses."""
    layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(1))
    return SimpleNamespace(storage=SimpleNamespace(layout=layout, data=stored.mT.flip(1)))


def test_patch_takes_over_mxfp4_that_transformers_rearranged(tmp_path, layers_run):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    plain = write_gpt_oss(tmp_path)
    stored, model = load_file(tmp_path / "model.safetensors"), copy.deepcopy(plain)
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts = Mxfp4GptOssExperts(model.config)
        for name in ("gate_up_proj", "down_proj"):
            blocks, scales, bias = (
                stored[f"model.layers.{index}.mlp.experts.{name}_{part}"]
                for part in ("blocks", "scales", "bias")
            )
            del experts._parameters[name]
            setattr(experts, name, rearranged(torch.nn.functional.pad(blocks.flatten(2), (0, 16, 0, 8))))
            setattr(experts, f"{name}_precision_config", SimpleNamespace(weight_scale=rearranged(scales)))
            getattr(experts, f"{name}_bias").copy_(bias)
    with pytest.raises(ValueError, match="quantised already"):
        moekit.patch(model, "int4")
    assert (moekit.patch(model), moekit.patch(model)) == (2, 0)
    assert row_errors(logits_of(model), logits_of(plain)).max() < FP32_LOGIT_ERROR
    assert ["mxfp4 weights" in layer for layer in layers_run] == [True, True]


def test_patch_points_to_the_way_in_for_mxfp4():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = tiny_model("gpt_oss", intermediate_size=96)
    moe_block(model, "gpt_oss").experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(NotImplementedError, match='load the model with experts_implementation="moekit"'):
        moekit.patch(model)
