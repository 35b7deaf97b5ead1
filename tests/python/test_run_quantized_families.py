"""Families whose quantised experts are stacked, turned or interleaved, or have latent projections.

Each checkpoint runs against its twin, which holds the same weights unquantised.
"""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import quantized_layouts as layouts
from quantized_support import formats_in, run, save_tensors
from run_support import ERROR_LIMITS, worst_row_error
from tiny_models import FAMILIES, HIDDEN, tiny_model

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [32, 32]}
fp8_blocks = partial(layouts.fp8, block=(32, 32), name="weight_scale_inv")


class Twins:
    def __init__(self, folder, name, original_format=True, **settings):
        self.plain, self.quantized = folder / "plain", folder / "quantized"
        self.layer = FAMILIES[name].layer
        for target in (self.plain, self.quantized):
            tiny_model(name, **settings).save_pretrained(target, save_original_format=original_format)
        self.weights = load_file(self.plain / "model.safetensors")
        self.tensors = dict(self.weights)

    def replace(self, part, store):
        """`store(weight)` gives tensors named by their suffix, and the weights that they stand for."""
        for name, weight in self.weights.items():
            if part not in name or "bias" in name or weight.dim() < 2:
                continue
            tensors, self.weights[name] = store(weight)
            stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            del self.tensors[name]
            self.tensors |= {name if key == "weight" else stem + key: value for key, value in tensors.items()}

    def save(self, settings):
        save_tensors(self.plain, self.weights)
        save_tensors(self.quantized, self.tensors)
        config = json.loads((self.plain / "config.json").read_text())
        (self.quantized / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    def check(self, device, layer=None):
        layer = self.layer if layer is None else layer
        x = torch.randn(23, HIDDEN)
        printed, y = run(self.quantized, layer, x, "--input-format", "plain", device=device)
        assert worst_row_error(y, run(self.plain, layer, x)[1]) < ERROR_LIMITS[torch.float32]
        return printed


def each_matrix(layout, turned=False, turn_stored=True):
    """For a matrix, or a stack of them."""

    def store(weight):
        if weight.dim() == 2:
            return layout(weight.shape)
        parts, weights = zip(
            *[layout((weight.mT if turned else weight).shape[1:]) for _ in weight], strict=True
        )
        tensors = {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
        if turned and turn_stored:
            tensors = {key: value.mT if value.dim() == 3 else value for key, value in tensors.items()}
        return tensors, torch.stack(weights).mT if turned else torch.stack(weights)

    return store


def gpt_oss_blocks(shape):
    tensors, weight = layouts.mxfp4(shape, names=("blocks", "scales"))
    return tensors | {"blocks": tensors["blocks"].unflatten(1, (-1, 16))}, weight


def test_gpt_oss_mxfp4(device, tmp_path):
    twins = Twins(tmp_path, "gpt_oss", intermediate_size=96)
    twins.replace(".experts.", each_matrix(gpt_oss_blocks, turned=True, turn_stored=False))
    twins.save({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router"]})
    assert formats_in(twins.check(device)) == {"experts": ("mxfp4", "plain")}


def test_gpt_oss_against_transformers_own_reader(device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def store(weight):
        tensors, _ = each_matrix(gpt_oss_blocks, turned=True, turn_stored=False)(weight)
        return tensors, convert_moe_packed_tensors(tensors["blocks"], tensors["scales"]).float().cpu()

    twins = Twins(tmp_path, "gpt_oss", intermediate_size=96)
    twins.replace(".experts.", store)
    twins.save({"quant_method": "mxfp4"})
    twins.check(device)


@pytest.mark.parametrize("name", ["llama4", "gpt_oss"])
@pytest.mark.parametrize(
    ("layout", "algorithm"), [(layouts.fp8, "FP8"), (layouts.nvfp4, "NVFP4")], ids=["fp8", "nvfp4"]
)
def test_turned_modelopt_experts(name, layout, algorithm, device, tmp_path):
    twins = Twins(tmp_path, name)
    twins.replace(".experts.", each_matrix(layout, turned=True))
    twins.save({"quant_method": "modelopt", "quant_algo": algorithm})
    twins.check(device)


def test_one_global_scale_for_all_experts(device, tmp_path):
    whole = torch.tensor(2e-4)

    def store(weight):
        tensors, weights = each_matrix(partial(layouts.nvfp4, whole=whole), turned=True)(weight)
        return tensors | {"weight_scale_2": whole}, weights

    twins = Twins(tmp_path, "llama4")
    twins.replace(".experts.", store)
    twins.save({"quant_method": "modelopt", "quant_algo": "NVFP4"})
    twins.check(device)


# With 48 rows each, the up projection starts within a block of the fused tensor.
@pytest.mark.parametrize(
    ("name", "original_format", "part", "turned"),
    [
        ("qwen3_5_moe", False, ".experts.", False),
        ("qwen3_vl_moe", False, ".experts.", False),
        ("qwen3_vl_moe", False, ".experts.", True),
        ("nemotron_h", True, "experts.", False),
        ("minimax_m2", True, ".experts.", False),
        ("deepseek_v3", True, "experts.", False),
        ("granitemoe", True, "put_linear", False),
    ],
)
def test_fp8_blocks(name, original_format, part, turned, device, tmp_path):
    twins = Twins(tmp_path, name, original_format)
    if turned:
        twins.weights = {key: value.mT if part in key else value for key, value in twins.weights.items()}
    bare = not original_format
    twins.replace(part, each_matrix(partial(fp8_blocks, name="scale_inv") if bare else fp8_blocks, turned))
    twins.save(BLOCKS)
    assert formats_in(twins.check(device))["experts"] == ("fp8", "plain")


@pytest.mark.parametrize("halves", [False, True])
def test_stacked_fp8_with_a_scale_for_each_matrix(halves, device, tmp_path):
    twins = Twins(tmp_path, "mistral4", original_format=False)
    twins.replace(".experts.down", each_matrix(partial(layouts.fp8, name="scale_inv")))
    block = (48, 0) if halves else None
    twins.replace(".experts.gate_up", each_matrix(partial(layouts.fp8, block=block, name="scale_inv")))
    twins.save(FP8)
    assert formats_in(twins.check(device))["experts"] == ("fp8_tensor", "plain")


def test_latent_projections_are_dequantised(device, tmp_path):
    twins = Twins(tmp_path, "nemotron_h", moe_latent_size=32)
    for part in ("experts.", "latent_proj"):
        twins.replace(part, each_matrix(fp8_blocks))
    twins.save(BLOCKS)
    printed = twins.check(device)
    assert "the projection to the latent width dequantised to fp32 at load, from fp8" in printed
    assert "the projection from the latent width dequantised" in printed


def test_layers_that_differ(device, tmp_path):
    twins = Twins(tmp_path, "olmoe", num_hidden_layers=3)
    twins.replace("layers.0.mlp.experts.", each_matrix(layouts.fp8))
    twins.replace("layers.1.mlp.experts.", each_matrix(layouts.nvfp4))
    algorithms = {
        f"model.layers.{n}.mlp.experts": {"quant_algo": name} for n, name in enumerate(["FP8", "NVFP4"])
    }
    twins.save({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms})
    formats = [formats_in(twins.check(device, layer))["experts"][0] for layer in range(3)]
    assert formats == ["fp8_tensor", "nvfp4", "fp32"]
