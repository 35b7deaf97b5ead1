"""What `moekit run` prints, and what it does with unusual and bad input."""

import re

import pytest
import torch
from safetensors.torch import load_file

from run_support import edit_config, edit_tensors, moekit, run_layer, try_layer
from tiny_models import FAMILIES, HIDDEN, VOCAB, tiny_model

X = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0))


def saved(name, folder, dtype=torch.float32):
    tiny_model(name, dtype).save_pretrained(folder)
    return folder


def refusal(folder, layer, inputs, *options):
    """The message of a run that must exit with 2, and leave every file as it was."""
    (folder / "y.safetensors").write_text("earlier output")
    files = {*folder.iterdir(), folder / "x.safetensors"}
    result = try_layer(folder, layer, inputs, *options)
    assert result.returncode == 2, result.stderr
    assert (folder / "y.safetensors").read_text() == "earlier output"
    assert set(folder.iterdir()) == files
    return result.stderr


def test_names_what_ran_and_keeps_to_that_tactic(tmp_path):
    folder = saved("step3p7", tmp_path, torch.bfloat16)
    inputs = {"hidden_states": X.bfloat16()}
    printed = try_layer(folder, 1, inputs).stdout
    experts = re.search(
        r"experts +kernel (\S+), format bf16, input format plain, activation step_swiglu:limit=2, on cpu",
        printed,
    )
    assert experts, printed
    assert re.search(
        r"shared +kernel \S+, format bf16, input format plain, activation step_swiglu:limit=3, on cpu",
        printed,
    )
    assert "converted" not in printed
    assert try_layer(folder, 1, inputs, "--tactic", experts[1]).stdout.count(f"kernel {experts[1]},") == 2
    assert "no_such_kernel" in refusal(folder, 1, inputs, "--tactic", "no_such_kernel")


def test_input_of_another_type_is_converted_and_says_so(tmp_path):
    folder = saved("mixtral", tmp_path, torch.bfloat16)
    assert "converted from fp32 to the layer's bf16" in try_layer(folder, 1, {"hidden_states": X}).stdout
    converted = run_layer(folder, 1, {"hidden_states": X})
    assert converted.dtype == torch.bfloat16
    assert torch.equal(converted, run_layer(folder, 1, {"hidden_states": X.bfloat16()}))


def test_input_too_large_for_the_weights_type(tmp_path):
    folder = saved("mixtral", tmp_path, torch.float16)
    assert "too large for the layer's type, fp16" in refusal(folder, 1, {"hidden_states": X * 1e6})


def test_the_stored_type_wins_over_the_configs(tmp_path):
    folder = saved("mixtral", tmp_path)
    edit_config(folder, dtype="bfloat16")
    assert run_layer(folder, 1, {"hidden_states": X}).dtype == torch.float32


def test_no_tokens(device, tmp_path):
    output = run_layer(saved("qwen2_moe", tmp_path), 1, {"hidden_states": X[:0]}, device=device)
    assert output.shape == (0, HIDDEN)


def test_the_output_may_replace_the_input(tmp_path):
    expected = run_layer(saved("mixtral", tmp_path), 1, {"hidden_states": X})
    file = tmp_path / "x.safetensors"
    result = moekit("run", tmp_path, "--layer", 1, "--input", file, "--output", file, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert torch.equal(load_file(file)["hidden_states"], expected)


def test_token_ids_as_a_tokenizer_gives_them_or_as_int32(tmp_path):
    folder = saved("deepseek_v4_hash", tmp_path)
    ids = torch.arange(5)
    expected = run_layer(folder, 0, {"hidden_states": X, "input_ids": ids})
    assert torch.equal(run_layer(folder, 0, {"hidden_states": X, "input_ids": ids[None].int()}), expected)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("mixtral", {"x": X}, "has no tensor 'hidden_states'"),
        ("mixtral", {"hidden_states": X[None]}, "'hidden_states' is [1, 5, 64], but must be [tokens, 64]"),
        (
            "mixtral",
            {"hidden_states": X[:, :8].clone()},
            "'hidden_states' is [5, 8], but must be [tokens, 64]",
        ),
        ("mixtral", {"hidden_states": X.double()}, "'hidden_states' is F64"),
        ("gemma4", {"hidden_states": X}, "has no tensor 'router_input'"),
        ("gemma4", {"hidden_states": X, "router_input": X[:2].clone()}, "'router_input' is [2, 64]"),
        ("deepseek_v4_hash", {"hidden_states": X}, "has no tensor 'input_ids'"),
        ("deepseek_v4_hash", {"hidden_states": X, "input_ids": torch.arange(4)}, "'input_ids' is [4]"),
        ("deepseek_v4_hash", {"hidden_states": X, "input_ids": torch.ones(5)}, "'input_ids' is F32"),
        ("deepseek_v4_hash", {"hidden_states": X, "input_ids": torch.full([5], VOCAB)}, "holds the id 97"),
        ("deepseek_v4_hash", {"hidden_states": X, "input_ids": torch.full([5], -1)}, "holds the id -1"),
    ],
)
def test_a_bad_input_file(name, inputs, message, tmp_path):
    error = refusal(saved(name, tmp_path), FAMILIES[name].layer, inputs)
    assert "x.safetensors" in error
    assert message in error


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (0, "layer 0 has no experts; the MoE layers are 1"),
        (2, "layer 2 does not exist"),
        (2**32 + 1, "--layer"),
    ],
)
def test_a_layer_that_cannot_run(layer, message, tmp_path):
    assert message in refusal(saved("deepseek_v3", tmp_path), layer, {"hidden_states": X})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 32}, "experts.0.w1.weight' is [48, 64], but must be [32, 64]"),
        ({"num_local_experts": 4}, "gate.weight' is [8, 64], but must be [4, 64]"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path):
    edit_config(saved("mixtral", tmp_path), **change)
    assert message in refusal(tmp_path, 1, {"hidden_states": X})


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mixtral", "layers.1.block_sparse_moe.experts.5.w3.weight"),
        ("deepseek_v3", "layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen2_moe", "layers.1.mlp.shared_expert_gate.weight"),
        ("gpt_oss", "layers.1.mlp.experts.down_proj_bias"),
        ("nemotron_h_latent", "layers.1.mixer.fc2_latent_proj.bias"),
    ],
)
def test_a_missing_tensor(name, tensor, tmp_path):
    edit_tensors(saved(name, tmp_path), lambda key, value: None if key.endswith(tensor) else value)
    error = refusal(tmp_path, 1, {"hidden_states": X})
    assert "model.safetensors: has no tensor" in error
    assert tensor in error


def test_a_routing_table_that_names_no_expert(tmp_path):
    folder = saved("deepseek_v4_hash", tmp_path)
    edit_tensors(folder, lambda key, value: value + 1 if key.endswith("tid2eid") else value)
    error = refusal(folder, 0, {"hidden_states": X, "input_ids": torch.arange(5)})
    assert "tid2eid' holds the id 8, but there are 8 experts" in error


def test_a_truncated_checkpoint(tmp_path):
    file = saved("mixtral", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    assert re.search(
        r"model.safetensors: tensor '\S+' is cut off", refusal(tmp_path, 1, {"hidden_states": X})
    )


def test_models_lists_presets_from_any_folder(tmp_path):
    listing = moekit("models", cwd=tmp_path).stdout
    assert re.search(r"^kimi_k3 +896 +16 +7168 +3584 +3072 +6144 +situ +Kimi K3$", listing, re.MULTILINE)
