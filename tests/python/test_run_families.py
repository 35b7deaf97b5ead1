"""`moekit run` against transformers' own modules, on checkpoints that transformers wrote."""

import pytest
import torch

from run_support import ERROR_LIMITS, edit_config, edit_tensors, moekit, run_layer, worst_row_error
from tiny_models import FAMILIES, HIDDEN, moe_block, tiny_model, token_ids

TOKENS = 37


def layer_inputs(dtype=torch.float32):
    x, residual = torch.randn(2, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(dtype)
    return {"hidden_states": x.clone(), "router_input": residual.clone(), "input_ids": token_ids(TOKENS)[0]}


@torch.no_grad()
def module_output(model, name, inputs):
    """In fp32, from the stored values: 16-bit logits would tie, and send tokens to other experts."""
    block = moe_block(model, name).float()
    x = inputs["hidden_states"].float()
    if name == "gemma4":
        _, weights, ids = block.router(inputs["router_input"].float())
        return block.experts(x, ids, weights)
    output = block(x[None], inputs["input_ids"][None]) if name.startswith("deepseek_v4") else block(x[None])
    return (output[0] if isinstance(output, tuple) else output).reshape(x.shape)


def error_against_module(model, name, folder, dtype=torch.float32, device="cpu"):
    inputs = layer_inputs(dtype)
    output = run_layer(folder, FAMILIES[name].layer, inputs, device=device)
    assert output.dtype == dtype
    return worst_row_error(output, module_output(model, name, inputs))


@pytest.mark.parametrize(
    ("dtype", "sharded"), [(torch.float32, False), (torch.bfloat16, True)], ids=["fp32", "bf16-sharded"]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_matches_the_module(name, dtype, sharded, device, tmp_path):
    model = tiny_model(name, dtype)
    model.save_pretrained(tmp_path, max_shard_size="60KB" if sharded else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded
    assert error_against_module(model, name, tmp_path, dtype, device) < ERROR_LIMITS[dtype]


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_fp16_matches_the_module(name, device, tmp_path):
    model = tiny_model(name, torch.float16)
    model.save_pretrained(tmp_path)
    assert error_against_module(model, name, tmp_path, torch.float16, device) < ERROR_LIMITS[torch.float16]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_modules_own_names_and_stacking_give_the_same_bits(name, tmp_path):
    model = tiny_model(name)
    outputs = []
    for original in (True, False):
        folder = tmp_path / str(original)
        model.save_pretrained(folder, save_original_format=original)
        outputs.append(run_layer(folder, FAMILIES[name].layer, layer_inputs()))
    assert torch.equal(*outputs)


def test_a_text_model_saved_without_its_head(tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.save_pretrained(tmp_path)
    assert error_against_module(model, "qwen3_moe", tmp_path) < ERROR_LIMITS[torch.float32]


def test_longcat_with_unused_matrices_for_its_identity_experts(tmp_path):
    model = tiny_model("longcat_flash")
    model.save_pretrained(tmp_path, save_original_format=False)

    def pad(name, tensor):
        return torch.cat([tensor[:8], tensor[:4] * torch.nan]) if name.endswith("gate_up_proj") else tensor

    edit_tensors(tmp_path, pad)
    assert error_against_module(model, "longcat_flash", tmp_path) < ERROR_LIMITS[torch.float32]


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("inter", [HIDDEN // 2, HIDDEN], ids=["square-gate-up", "square-down"])
def test_qwen3_vl_in_either_orientation(inter, turned, tmp_path):
    model = tiny_model("qwen3_vl_moe", moe_intermediate_size=inter)
    model.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, lambda name, tensor: tensor.mT if turned and ".experts." in name else tensor)
    assert error_against_module(model, "qwen3_vl_moe", tmp_path) < ERROR_LIMITS[torch.float32]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("olmoe", {"norm_topk_prob": True}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
        ("step3p7", {"swiglu_limits": [0, 0]}),
    ],
)
def test_other_settings_match_the_module(name, settings, tmp_path):
    model = tiny_model(name, **settings)
    model.save_pretrained(tmp_path)
    assert error_against_module(model, name, tmp_path) < ERROR_LIMITS[torch.float32]


# If the tiny models never reached these, the tests above would pass with them dropped.
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt_oss", {"swiglu_limit": 1e6}),
        ("minimax_m3", {"swiglu_limit": 1e6}),
        ("deepseek_v4", {"swiglu_limit": 1e6}),
        ("step3p7", {"swiglu_limits": None}),
        ("step3p7", {"swiglu_limits_shared": None}),
        ("step3p7", {"use_moe_router_bias": False}),
        ("minimax_m2", {"use_routing_bias": False}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"topk_group": 4}),
        ("mistral4", {"topk_group": 4}),
        ("phimoe", {"router_jitter_noise": 0.01}),
    ],
)
def test_each_option_changes_the_answer(name, change, tmp_path):
    model = tiny_model(name)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
    assert error_against_module(model, name, tmp_path) > 3 * ERROR_LIMITS[torch.bfloat16]


def test_every_listed_family_has_a_tiny_model():
    listing = moekit("models").stdout.split("model_type in config.json\n")[1]
    families = [set(line.replace(",", " ").split()[1:]) for line in listing.splitlines()]
    tested = {family.model_type for family in FAMILIES.values()}
    assert families
    assert [types for types in families if not types & tested] == []
