"""`moekit flops` and `moekit.flops`: known values, identities and bad input."""

import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moekit
from flops_support import CONFIGS, DATA, config_of, path_of
from run_support import moekit as run

EXACT = list(csv.DictReader((DATA / "flops" / "exact.csv").read_text().splitlines()))
COSTS = [
    "total_params",
    "active_params",
    "trainable_params",
    "forward_flops",
    "train_flops",
    "sequence_flops",
]
QWEN = path_of("qwen3-30b-a3b")


def counted(*arguments):
    process = run("flops", *arguments, "--json", "-")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def blocks_of(counts):
    return {block["kind"]: block for block in counts["blocks"]}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_program_and_the_function_give_the_exact_values(name):
    rows = [row for row in EXACT if row["file"] == f"{name}.json"]
    assert len(rows) == 4
    for row in rows:
        batch, seq_len = int(row["batch"]), int(row["seq_len"])
        expected = {key: int(value) for key, value in row.items() if key.endswith(("params", "flops"))}
        counts = counted(path_of(name), "--seq-len", seq_len, "--batch", batch)
        assert {key: counts[key] for key in expected} == expected
        assert moekit.flops(config_of(name), seq_len, batch) == counts
        assert 3 * counts["forward_flops"] == counts["train_flops"]


@given(
    name=st.sampled_from(CONFIGS),
    lengths=st.lists(st.integers(1, 20_000), min_size=1, max_size=4),
    batch=st.integers(1, 10**6),
    lora_rank=st.none() | st.integers(1, 64),
)
def test_documents_and_blocks_add_up(name, lengths, batch, lora_rank):
    packed = moekit.flops(path_of(name), batch=batch, lengths=lengths, lora_rank=lora_rank)
    alone = [moekit.flops(path_of(name), length, lora_rank=lora_rank) for length in lengths]
    for key in ("tokens", "forward_flops", "train_flops"):
        assert packed[key] == batch * sum(counts[key] for counts in alone)
    for key in COSTS:
        assert packed[key] == sum(block[key] for block in packed["blocks"])


@pytest.mark.parametrize(("seq_len", "batch"), [(2**17, 2**13), (2**31, 2**13)])
def test_counts_past_64_bits_stay_exact(seq_len, batch):
    # Causal FLOPs are a·s + b·s(s+1)/2, and two rows of the table give a and b.
    known = {
        int(row["seq_len"]): int(row["train_flops"])
        for row in EXACT
        if row["file"] == "deepseek-v3.json" and row["batch"] == "1"
    }
    per_pair = (known[4096] // 4096 - known[256] // 256) * 2 // (4096 - 256)
    expected = batch * (known[256] // 256 * seq_len + per_pair * seq_len * (seq_len - 256) // 2)
    assert expected > 2**64
    assert counted(path_of("deepseek-v3"), "--seq-len", seq_len, "--batch", batch)["train_flops"] == expected


def test_the_largest_sizes_do_not_wrap():
    sizes = dict.fromkeys(["num_attention_heads", "head_dim", "num_hidden_layers", "num_experts"], 4096)
    config = config_of("qwen3-30b-a3b", hidden_size=2**20, moe_intermediate_size=2**20, **sizes)
    blocks = blocks_of(moekit.flops(config, 2**31, 2**13))
    assert blocks["experts"]["total_params"] == 3 * 2**64
    assert blocks["attention"]["sequence_flops"] == 6 * 2**13 * 2**12 * 2**25 * 2**30 * (2**31 + 1)


def test_other_published_sizes():
    large = config_of("gpt-oss-20b", ["layer_types"], num_hidden_layers=36, num_local_experts=128)
    counts = moekit.flops(large)
    # OpenAI's model card gives 116.83B and 5.13B, the second without the embedding table.
    assert round(counts["total_params"] / 1e9, 2) == 116.83
    assert round((counts["active_params"] - counts["embedding_params"]) / 1e9, 2) == 5.13


@pytest.mark.parametrize("name", ["deepseek-v3", "step-3.5-flash", "nemotron-3-super-120b-a12b"])
def test_mtp_counts_only_if_asked_for(name):
    plain, with_mtp = moekit.flops(path_of(name)), counted(path_of(name), "--mtp")
    assert with_mtp["train_flops"] == plain["train_flops"] + plain["mtp_flops"] > plain["train_flops"]
    assert with_mtp["total_params"] == plain["total_params"] + plain["mtp_params"]
    assert "multi-token" in plain["notes"][0]
    assert with_mtp["notes"] == []


def test_lora_spares_the_weight_gradients_but_not_attention():
    full = moekit.flops(QWEN)
    lora = counted(QWEN, "--lora-rank", 32, "--moe-rank-scaling", "--lora-targets", "experts,v_proj")
    expert = 4 * ((2048 + 2 * 768) + (768 + 2048))
    value = 32 * (2048 + 4 * 128)
    assert lora["trainable_params"] == 48 * (128 * expert + value)
    frozen = (full["train_flops"] - full["sequence_flops"]) * 2 // 3
    assert lora["train_flops"] == frozen + full["sequence_flops"] + 6 * 4096 * 48 * (8 * expert + value)


def test_a_rounded_rank_is_reported():
    counts = moekit.flops(path_of("nemotron-3-super-120b-a12b"), lora_rank=32, moe_rank_scaling=True)
    assert "Rank 32 is no multiple of top-k, 22: the experts get rank 1." in counts["notes"]


def test_mfu_of_a_published_run():
    # NeMo Automodel gives 21.773 s, 12,040 tokens/s a GPU and 277 TFLOP/s for this step.
    step = [QWEN, "--batch", 512, "--step-time", 21.773, "--devices", 8]
    counts = counted(*step)
    assert counts["tokens_per_s"] / 8 == pytest.approx(12_040, abs=1)
    assert counts["tflops_per_device"] == pytest.approx(277, abs=1)
    assert counts["mfu"] == counts["tflops_per_device"] / 989
    assert counted(*step, "--gpu", "A100") == counted(*step, "--peak-tflops", 312)
    assert moekit.flops(QWEN, batch=512, step_time=21.773, devices=8) == counts
    assert "MFU 28.1% of a peak of 989 TFLOP/s" in run("flops", *step).stdout


def test_a_vision_language_config_says_what_is_counted(tmp_path):
    shutil.copy(path_of("kimi-k2.5"), tmp_path / "config.json")
    process = run("flops", tmp_path, "--json", tmp_path / "out.json")
    assert "text model of a vision-language config (kimi_k25)" in process.stdout
    assert json.loads((tmp_path / "out.json").read_text()) == moekit.flops(tmp_path)
    assert "would replace the config" in run("flops", tmp_path, "--json", tmp_path / "config.json").stderr


@pytest.mark.parametrize("name", CONFIGS)
def test_no_size_is_guessed(name):
    """Without any one field, a config is refused by that name or counts the same, if no rule replaces it."""
    has_a_rule = {"head_dim", "moe_layers_enum", "layer_types", "attention_other_setting", "moe_latent_size"}
    if name == "llama-3.1-8b":
        has_a_rule.add("num_key_value_heads")
    whole = moekit.flops(config_of(name))
    text = config_of(name).get("text_config", config_of(name))
    for key in [key for key, value in text.items() if not isinstance(value, bool) and key not in has_a_rule]:
        try:
            counts = moekit.flops(config_of(name, [key]))
        except ValueError as error:
            counts = {"error": str(error)}
        if "error" in counts:
            assert key in counts["error"]
        else:
            assert [counts[cost] for cost in COSTS] == [whole[cost] for cost in COSTS], key


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("llama-3.1-8b", model_type="falcon"), "cannot count model_type 'falcon'"),
        (config_of("deepseek-v3", model_type="deepseek_v4"), "cannot count model_type 'deepseek_v4'"),
        (config_of("kimi-k2.5") | {"model_type": "kimi_k3"}, "cannot count model_type 'kimi_k3'"),
        (config_of("qwen3.5-27b", ["head_dim"]), "'text_config.head_dim' or "),
        (config_of("glm-5", kv_lora_rank=-1), "'kv_lora_rank' must be an integer from 1"),
        (config_of("mixtral-8x7b", num_experts_per_tok=9), "cannot choose 9 of 8 experts"),
        (config_of("gpt-oss-20b", layer_types=["full_attention"]), "an entry for every layer"),
        (config_of("gpt-oss-20b", layer_types=["other"] * 24), "'layer_types[0]' must be"),
        (config_of("nemotron-3-super-120b-a12b", hybrid_override_pattern="MEX"), "each M, *, E or -"),
    ],
)
def test_bad_configs_are_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    process = run("flops", tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seq-len 0", "a sequence length must be from 1"),
        ("--lengths 5,-2", "got -2"),
        ("--seq-len 8 --lengths 8", "not both"),
        ("--batch 0", "the batch must be at least 1"),
        (f"--batch {2**63 - 1} --seq-len {2**31}", "the limit is 17592186044416"),
        ("--mtp", "declares no multi-token prediction"),
        ("--lora-rank 0", "the LoRA rank must be"),
        ("--lora-rank 4 --moe-rank-scaling", "at least top-k, 8"),
        ("--lora-rank 4 --lora-targets qkv", "'qkv' is not in this model, which has experts, k_proj"),
        ("--moe-rank-scaling", "need --lora-rank"),
        ("--devices 8", "need --step-time"),
        ("--step-time nan", "the step time must be"),
        ("--step-time 1 --devices 0", "at least 1 device"),
        ("--step-time 1 --gpu z80", "unknown GPU 'z80'"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    process = run("flops", QWEN, *arguments.split())
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"config": "qwen3_30b"}, ValueError, "is a preset"),
        ({"config": 3}, TypeError, "a path, a dict or a config"),
        ({"seq_len": 2**70}, ValueError, "out of range"),
        ({"seq_len": 1.5}, TypeError, "must be an integer"),
        ({"lengths": []}, ValueError, "at least one sequence length"),
        ({"lora_rank": 8, "lora_targets": []}, ValueError, "lora_targets is empty"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        moekit.flops(**{"config": QWEN} | arguments)
