"""`moekit run` on checkpoints that each format's own tool wrote, against what that tool reads back.

The tests of a tool that is not installed skip. The extra `quantizers` has those that `test` lacks.
"""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantized_layouts as layouts
from quantized_support import BLOCK, QUANTIZED_INPUT_LIMIT, Layer, formats_in, run, save_tensors
from run_support import ERROR_LIMITS, worst_row_error
from tiny_models import moe_block, tiny_model, token_ids

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 32}
QWEN_SIZES = SIZES | {"moe_intermediate_size": 384, "shared_expert_intermediate_size": 128}


def linear_of(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
    linear.weight.data = weight.clone()
    return linear


@torch.no_grad()
def block_output(model, name, x):
    output = moe_block(model, name)(x[None])
    return (output[0] if isinstance(output, tuple) else output).reshape(x.shape)


@pytest.mark.parametrize(("scale_fmt", "inputs"), [("float", "fp8_block"), ("ue8m0", "fp8_block_e8m0")])
def test_transformers_fp8(scale_fmt, inputs, device, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    tiny_model("qwen2_moe", **QWEN_SIZES).save_pretrained(tmp_path)
    settings = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    tensors = load_file(tmp_path / "model.safetensors")
    chosen = {name: [tensor] for name, tensor in tensors.items() if "expert" in name and "_proj" in name}
    save_tensors(tmp_path, tensors | quantize.convert(chosen))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings.to_dict()}))

    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        experts_implementation="eager",
    ).cpu()
    x = torch.randn(19, 256)
    _, y = run(tmp_path, 1, x, "--input-format", "plain", device=device)
    assert worst_row_error(y, block_output(model, "qwen2_moe", x)) < ERROR_LIMITS[torch.float32]
    assert formats_in(run(tmp_path, 1, x, device=device)[0])["experts"] == ("fp8", inputs)


def calibrate(linear):
    """compressed-tensors leaves the observing to its callers. This takes each block's extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, scheme = linear.weight.data, linear.quantization_scheme
    rows, columns = (*linear.weight_scale.shape, 1)[:2]
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    whole = None
    if hasattr(linear, "weight_global_scale"):
        whole = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
    linear.weight_scale.data.copy_(scale.reshape(linear.weight_scale.shape))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.data.copy_(zero_point.reshape(linear.weight_scale.shape))
    # A range that the inputs pass, so that a misread scale shows.
    low, high = torch.tensor(-1.5), torch.tensor(1.5)
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data = generate_gparam(low, high)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.copy_(calculate_qparams(low, high, scheme.input_activations)[0])


@pytest.mark.parametrize(
    ("preset", "formats"),
    [
        ("FP8", ("fp8_tensor", "fp8_static")),
        ("FP8_DYNAMIC", ("fp8_channel", "fp8_token")),
        ("FP8_BLOCK", ("fp8", "fp8_block")),
        ("W8A8", ("int8", "plain")),
        ("W8A16", ("int8", "plain")),
        ("W4A16", ("int4", "plain")),
        ("W4A16_ASYM", ("int4", "plain")),
        ("W4AFP8", ("int4", "fp8_token")),
        ("NVFP4A16", ("nvfp4", "plain")),
        ("NVFP4", ("nvfp4", "nvfp4")),
        ("MXFP4A16", ("mxfp4", "plain")),
        ("MXFP4", ("mxfp4", "mxfp4")),
        ("MXFP4xFP8", ("mxfp4", "fp8_block")),
        ("MXFP8", ("mxfp8", "mxfp8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_tensors(preset, formats, device, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    layer = Layer(inter=384)
    model = torch.nn.Module()
    for name in layer.shapes:
        parent = model
        *path, last = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, linear_of(layer.weight(name)))
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    for name in layer.shapes:
        calibrate(model.get_submodule(name))
    simulated = copy.deepcopy(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    layer.tensors = {name: tensor for name, tensor in layer.tensors.items() if "_proj" not in name}
    layer.tensors |= model.state_dict()
    layer.save(tmp_path)
    compressor.update_config(tmp_path)

    printed, _ = run(tmp_path, 0, layer.x, device=device)
    assert formats_in(printed) == {"experts": formats, "shared": formats}
    # The tool's MX activations round their scales another way, and its INT8 ones have no counterpart.
    if preset not in ("W8A8", "MXFP4", "MXFP8"):
        layer.linears |= {name: simulated.get_submodule(name) for name in layer.shapes}
        layer.check(tmp_path, device=device)

    compressor.decompress_model(model)
    for name in layer.shapes:
        layer.store(name, {}, model.get_submodule(name).weight.data)
    _, y = run(tmp_path, 0, layer.x, "--input-format", "plain", device=device)
    # The tool gives FP4 weights back in bf16.
    read_back = model.get_submodule(f"{BLOCK}experts.0.up_proj").weight.dtype
    assert worst_row_error(y, layer.output()) < ERROR_LIMITS[read_back]


@pytest.fixture
def modelopt(monkeypatch):
    # Recent PyTorch no longer has this decorator, which ModelOpt applies on import.
    if not hasattr(torch.jit, "script"):
        monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    return pytest.importorskip("modelopt.torch.quantization")


def modelopt_model(modelopt, name, recipe):
    model = tiny_model(name, **(QWEN_SIZES if name == "qwen2_moe" else SIZES))
    return modelopt.quantize(model, getattr(modelopt, recipe), lambda model: model(token_ids(96)))


@pytest.mark.parametrize(
    ("recipe", "formats"),
    [
        ("FP8_DEFAULT_CFG", ("fp8_tensor", "fp8_static")),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", ("fp8_channel", "fp8_token")),
        ("INT4_AWQ_CFG", ("int4", "plain")),
        ("W4A8_AWQ_BETA_CFG", ("int4", "fp8_static")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_modelopt_against_its_simulation(recipe, formats, modelopt, device, tmp_path):
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    model = modelopt_model(modelopt, "qwen2_moe", recipe)
    # The export does this too, which gives gate and up the same scales.
    requantize_resmooth_fused_llm_layers(model)
    simulated = copy.deepcopy(model)
    # W4A8 rounds the weights a second time, to FP8, which moekit never does.
    for module in simulated.modules():
        if isinstance(module, modelopt.nn.SequentialQuantizer):
            module[1].disable()
    x = torch.randn(19, 256)
    expected = block_output(simulated, "qwen2_moe", x)
    export_hf_checkpoint(model, export_dir=tmp_path)
    printed, y = run(tmp_path, 1, x, device=device)
    assert formats_in(printed) == {"experts": formats, "shared": formats}
    limit = ERROR_LIMITS[torch.float32] if formats[1] == "plain" else QUANTIZED_INPUT_LIMIT
    assert worst_row_error(y, expected) < limit


def modelopt_dequantize(weights, values, scales, whole):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    if weights in ("fp8_tensor", "int8"):
        return from_quantized_weight(values, scales, "int8_wo" if weights == "int8" else "fp8", torch.float32)
    if values.dim() == 3:
        experts = zip(values.mT, scales.mT, strict=True)
        return torch.stack([modelopt_dequantize(weights, *expert, whole) for expert in experts]).mT
    shape = torch.Size([len(values), values.shape[1] * (2 if weights.endswith("4") else 1)])
    tensor = getattr(qtensor, f"{weights.upper()}QTensor")(shape, torch.float32, values.contiguous())
    blocks = {"fp8": {-1: 128, -2: 128}, "nvfp4": {-1: 16}}.get(weights, {-1: 32})
    scales = scales.reshape({"fp8": (len(scales), -1), "mxfp4": (-1, 1)}.get(weights, scales.shape))
    return tensor.dequantize(torch.float32, scale=scales.contiguous(), double_scale=whole, block_sizes=blocks)


@pytest.mark.parametrize(
    ("name", "recipe", "formats"),
    [
        ("llama4", "FP8_DEFAULT_CFG", ("fp8_tensor", "fp8_static")),
        ("qwen2_moe", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", ("fp8", "plain")),
        ("qwen2_moe", "INT8_WEIGHT_ONLY_CFG", ("int8", "plain")),
        *[(name, "NVFP4_DEFAULT_CFG", ("nvfp4", "nvfp4")) for name in ("qwen2_moe", "llama4", "gpt_oss")],
        ("qwen2_moe", "MXFP4_DEFAULT_CFG", ("mxfp4", "mxfp4")),
        ("qwen2_moe", "MXFP8_DEFAULT_CFG", ("mxfp8", "mxfp8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_modelopt_against_its_dequantised_weights(name, recipe, formats, modelopt, device, tmp_path):
    from modelopt.torch.export import export_hf_checkpoint

    quantized, plain = tmp_path / "quantized", tmp_path / "plain"
    export_hf_checkpoint(modelopt_model(modelopt, name, recipe), export_dir=quantized)
    stored = load_file(quantized / "model.safetensors")
    tensors = {key: tensor for key, tensor in stored.items() if "_scale" not in key}
    for key, values in tensors.items():
        stem = f"{key}_scale" if key.endswith(".weight") else f"{key}_weight_scale"
        if stem in stored:
            tensors[key] = modelopt_dequantize(formats[0], values, stored[stem], stored.get(f"{stem}_2"))
    plain.mkdir()
    save_tensors(plain, tensors)
    config = json.loads((quantized / "config.json").read_text())
    (plain / "config.json").write_text(json.dumps(config | {"quantization_config": None}))

    x = torch.randn(19, 256)
    _, y = run(quantized, 1, x, "--input-format", "plain", device=device)
    assert worst_row_error(y, run(plain, 1, x)[1]) < ERROR_LIMITS[torch.float32]
    assert formats_in(run(quantized, 1, x, device=device)[0])["experts"] == formats


@pytest.mark.parametrize(
    ("bits", "symmetric", "desc_act", "version"),
    [
        (4, True, False, "gptq"),
        (4, False, True, "gptq"),
        (4, False, True, "gptq_v2"),
        (8, True, True, "gptq"),
    ],
)
def test_gptqmodel(bits, symmetric, desc_act, version, device, tmp_path):
    kernels = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = QuantizeConfig(bits=bits, group_size=64, sym=symmetric, desc_act=desc_act, format=version)
    layer = Layer(inter=192, dtype=torch.float16)
    for name, (outputs, inputs) in layer.shapes.items():
        index = layouts.shuffled_groups(inputs, 64, inputs) if desc_act else torch.arange(inputs) // 64
        _, zeros, scales, _ = layouts.integers((outputs, inputs), bits, 64, symmetric)
        module = kernels.TorchLinear(bits, 64, symmetric, desc_act, inputs, outputs)
        module.pack_original(
            linear_of(layer.weight(name).float()), scales.float(), zeros.float(), index.int()
        )
        module.optimize = lambda *_, **__: None  # spares the test a torch.compile
        module.post_init()
        weight = module.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(module, settings)
        layer.store(name, module.state_dict(), weight)
    layer.save(tmp_path, json.loads(json.dumps(settings.to_dict(), default=str)))
    assert formats_in(layer.check(tmp_path, device=device))["experts"] == (f"int{bits}", "plain")


def test_autoawq(device, tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.models._config import AwqConfig
    from awq.utils.packing_utils import dequantize_gemm

    layer = Layer(inter=192, dtype=torch.float16)
    for name, shape in layer.shapes.items():
        _, zeros, scales, weight = layouts.integers(shape, 4, 64, False)
        module = gemm.WQLinear_GEMM.from_linear(
            linear_of(weight), 4, 64, scales=scales.T.float(), zeros=zeros.T
        )
        layer.store(
            name, module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 64).T
        )
    layer.save(tmp_path, AwqConfig(q_group_size=64).to_transformers_dict())
    assert formats_in(layer.check(tmp_path, device=device))["experts"] == ("int4", "plain")
