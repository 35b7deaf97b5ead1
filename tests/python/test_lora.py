"""Adapters in models, and PEFT's files."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import moekit
from plain_torch import assert_rows_close, row_errors
from plain_training import assert_gradients_close, merged, trained_gradients
from tiny_models import FP32_LOGIT_ERROR, count_layers, logits_of, moe_block, tiny_model, token_ids

peft = pytest.importorskip("peft", minversion="0.19.1")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def randomized(model):
    """B starts as zeros, which would hide any fault."""
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.1)
    return model


def assert_same_logits(model, other):
    assert row_errors(logits_of(model), logits_of(other)).max() < FP32_LOGIT_ERROR


def saved_by_peft(folder, name="qwen3_moe", **settings):
    settings = {"r": 2, "lora_alpha": 5, "target_modules": [], "target_parameters": BOTH} | settings
    model = randomized(peft.get_peft_model(tiny_model(name), peft.LoraConfig(**settings)))
    model.save_pretrained(folder)
    assert row_errors(logits_of(model), logits_of(tiny_model(name))).median() > 100 * FP32_LOGIT_ERROR
    return model


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"target_parameters": BOTH[:1], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": ["layers.1.mlp.experts.down_proj"]}),
        (
            "mixtral",
            {"target_modules": ["q_proj"], "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"q_proj": 1}},
        ),
        ("gpt_oss", {}),
        ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("longcat_flash", {}),
        ("llama4", {}),
    ],
)
def test_what_peft_saved_gives_its_logits(name, settings, device, tmp_path):
    theirs = saved_by_peft(tmp_path, name, **settings)
    ours = tiny_model(name).to(device)
    assert moekit.load_lora(ours, tmp_path) > 0
    assert_same_logits(ours, theirs)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h", "longcat_flash", "llama4"])
def test_peft_loads_what_was_saved(name, device, tmp_path):
    ours = tiny_model(name).to(device)
    layers = moekit.add_lora(ours, 12, 7, moe_rank_scaling=True, use_rslora=True, target_modules=["o_proj"])
    assert layers == count_layers(ours)
    moekit.save_lora(randomized(ours), tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert_same_logits(ours, peft.PeftModel.from_pretrained(tiny_model(name), tmp_path))
    again = tiny_model(name).to(device)
    assert moekit.load_lora(again, tmp_path) == layers
    assert_same_logits(again, ours)


@pytest.mark.parametrize(
    ("name", "block", "projections"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_adapters_for_a_module_of_each_expert(name, block, projections, tmp_path):
    expected = tiny_model(name)
    experts, tensors = expected.model.layers[1].mlp.experts, {}
    for expert in range(8):
        matrices = (*experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert])
        for projection, matrix in zip(projections, matrices, strict=True):
            a, b = torch.randn(2, matrix.shape[1]) / 8, torch.randn(len(matrix), 2) / 8
            stem = f"base_model.model.model.layers.1.{block}.experts.{expert}.{projection}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            matrix += 3 * b @ a
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=projections).save_pretrained(tmp_path)
    ours = tiny_model(name)
    assert moekit.load_lora(ours, tmp_path) == 1
    assert_same_logits(ours, expected)


def test_older_releases_of_peft_turn_the_matrices(tmp_path):
    theirs = saved_by_peft(tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for key in [key for key in tensors if "lora_A" in key]:
        a, b = tensors[key].view(8, 2, -1), tensors[key.replace("lora_A", "lora_B")].view(-1, 2, 8)
        tensors[key] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[key.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit_config(tmp_path, peft_version="0.18.1")
    ours = tiny_model("qwen3_moe")
    moekit.load_lora(ours, tmp_path)
    assert_same_logits(ours, theirs)


def test_pefts_own_wrappers_train_on_moekit(device, tmp_path, layers_run):
    theirs = saved_by_peft(tmp_path).to(device)
    ours = copy.deepcopy(theirs)
    ours.set_experts_implementation("moekit")
    ids = token_ids(24).to(device)
    for model in (theirs, ours):
        model(input_ids=ids, labels=ids).loss.backward()
    assert layers_run
    assert_gradients_close(trained_gradients(ours), trained_gradients(theirs), 10 * FP32_LOGIT_ERROR)


def edit_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_loading_replaces_the_adapters_that_a_model_has(tmp_path):
    theirs = saved_by_peft(tmp_path, target_parameters=BOTH[1:])
    ours = tiny_model("qwen3_moe")
    moekit.add_lora(ours, 4, target_modules=["q_proj"])
    moekit.load_lora(randomized(ours), tmp_path)
    assert_same_logits(ours, theirs)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"r": 4}, ValueError, r"lora_A.weight must be floats \[32, 64\]"),
        ({"r": "2"}, ValueError, "r must be a positive number"),
        ({"lora_alpha": None}, ValueError, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, ValueError, "bad pattern"),
        ({"use_rslora": "false"}, ValueError, "use_rslora must be a bool"),
        ({"peft_type": "IA3"}, ValueError, "peft_type must be LORA"),
        ({"use_dora": True}, NotImplementedError, "use_dora is set"),
        ({"init_lora_weights": "pissa_niter_4"}, NotImplementedError, "changed the model's own weights"),
    ],
)
def test_a_config_that_does_not_fit_changes_nothing(settings, error, message, tmp_path):
    saved_by_peft(tmp_path)
    edit_config(tmp_path, **settings)
    model = tiny_model("qwen3_moe")
    with pytest.raises(error, match=message):
        moekit.load_lora(model, tmp_path)
    assert all("lora_" not in name and weight.requires_grad for name, weight in model.named_parameters())


def test_missing_damaged_and_foreign_tensors_are_refused(tmp_path):
    model = tiny_model("qwen3_moe")
    with pytest.raises(ValueError, match="is not a folder with an adapter_config"):
        moekit.load_lora(model, tmp_path)
    saved_by_peft(tmp_path, target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match=r"such as base_model\.model\.model\.embed_tokens"):
        moekit.load_lora(model, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: t for key, t in load_file(path).items() if "1.mlp.experts.lora_B" not in key}, path)
    with pytest.raises(ValueError, match=r"has no .*layers\.1\.mlp\.experts\.lora_B"):
        moekit.load_lora(model, tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot read"):
        moekit.load_lora(model, tmp_path)


def test_fresh_adapters_change_nothing_and_are_all_that_trains(device):
    model = tiny_model("qwen3_moe").to(device)
    plain = copy.deepcopy(model)
    moekit.add_lora(model, 6, 12, moe_rank_scaling=True, target_modules=["q_proj"])
    assert_same_logits(model, plain)
    assert all(("lora_" in name) == weight.requires_grad for name, weight in model.named_parameters())
    experts, linear = moe_block(model, "qwen3_moe").experts, model.model.layers[0].self_attn.q_proj
    assert (experts.down_lora.rank, experts.down_lora.scale) == (2, 6)
    assert (linear.lora.rank, linear.lora.scale) == (6, 2)
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="which eager would ignore"):
        logits_of(model)


def test_bad_requests_are_refused():
    moe = moekit.MoE(8, 4, 64, 32)
    for options, message in [
        ({"rank": 0}, "rank must be a positive integer"),
        ({"rank": 513}, "at most 512"),
        ({"rank": 3, "moe_rank_scaling": True}, "leaves the experts no rank"),
        ({"rank": 4, "target_modules": ["router"]}, "no linear layer that can be adapted"),
    ]:
        with pytest.raises(ValueError, match=message):
            moekit.add_lora(moe, **options)
    with pytest.warns(UserWarning, match="top-k 4 does not divide rank 6"):
        moekit.add_lora(moe, 6, moe_rank_scaling=True)
    with pytest.raises(ValueError, match="has an adapter already"):
        moekit.add_lora(moe, 4)
    with pytest.raises(ValueError, match="has no MoE layer"):
        moekit.add_lora(torch.nn.Linear(2, 2), 4)


def test_a_block_acts_as_its_merged_twin_and_as_peft_does(device, tmp_path):
    moe = moekit.MoE(4, 2, 64, 48, device=device)
    twin, wrapped = copy.deepcopy(moe), copy.deepcopy(moe)
    moekit.add_lora(moe, 2, 3)
    moekit.save_lora(randomized(moe), tmp_path)
    for weight, factors in (
        (twin.experts.w_gate_up, moe.experts.gate_up_lora),
        (twin.experts.w_down, moe.experts.down_lora),
    ):
        weight.data.copy_(merged(weight, moekit.Lora(factors.lora_a, factors.lora_b, 1.5)))
    x = torch.randn(9, 64).to(device)
    assert_rows_close(moe(x), twin(x))
    assert_rows_close(moe(x), peft.PeftModel.from_pretrained(wrapped, tmp_path, torch_device=device)(x))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_moves_between_quantised_and_plain_models(name, tmp_path):
    quantized, plain = tiny_model(name), tiny_model(name)
    moekit.patch(quantized, "int8")
    moekit.patch(plain)
    noise = row_errors(logits_of(quantized), logits_of(plain)).median()
    moekit.add_lora(quantized, 4, 16)
    moekit.save_lora(randomized(quantized), tmp_path)
    assert row_errors(logits_of(quantized), logits_of(plain)).median() > 10 * noise
    moekit.load_lora(plain, tmp_path)
    assert row_errors(logits_of(quantized), logits_of(plain)).median() < 3 * noise
