"""The training benchmark's runs, on tiny models."""

import json
import subprocess
import sys

import pytest
import torch

import moekit
from flops_support import path_of
from moekit.train_bench import _data, _distribute, _job, _recipe, _shipped, _text_config
from run_support import moekit as run_program
from train_bench_support import RECIPES, recipe_with, results, row_of

pytestmark = pytest.mark.usefixtures("one_thread")

EXACT = ["--tiny", "--dtype", "fp32", "--device", "cpu"]


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_trains_alike_with_either_experts(name, capsys, device):
    # Packing and the router vary from one recipe to the next.
    index = RECIPES.index(name)
    options = [name, "--tiny", "--dtype", "fp32", "--device", device, "--steps", "2"]
    options += ["--packed"] * (index % 3 == 0) + ["--router", "real"] * (index % 4 < 2)
    options += ["--attention", "eager"] * (device == "cuda")
    ours = row_of(capsys, *options)
    theirs = row_of(capsys, *options, "--experts-implementation", "eager")
    assert ours["kernel"].startswith("moekit ")
    assert theirs["kernel"] == "eager"
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
    assert ours["flops"] == theirs["flops"]


def test_the_rates_follow_from_the_time_and_the_count(capsys, device):
    found = results(
        capsys, "glm-4.7-flash", "--tiny", "--device", device, "--steps", "4", "--peak-tflops", "2"
    )
    row = found["results"][0]
    config = _text_config.read_text_config(path_of("glm-4.7-flash"), None, None, tiny=True)
    assert row["flops"] == moekit.flops(config.fields, 32, 4)["train_flops"]
    assert (row["tokens"], row["replays"], len(row["losses"]), row["format"]) == (128, 3, 4, "bf16")
    assert row["tokens_per_s"] == pytest.approx(128 / row["step_seconds"])
    assert row["tflops"] == pytest.approx(row["flops"] / row["step_seconds"] / 1e12)
    assert row["mfu"] == pytest.approx(row["tflops"] / 2)
    assert row["peak_memory_bytes"] > 8 * found["shape"]["total_params"]


def test_packed_rows_count_their_real_tokens(capsys):
    options = ["minimax-m2.5", *EXACT, "--seq-len", "64"]
    whole, packed = row_of(capsys, *options), row_of(capsys, *options, "--packed")
    real_tokens = packed["tokens_per_s"] * packed["step_seconds"]
    assert 0.75 * 256 < real_tokens < 256
    assert packed["flops"] / real_tokens < whole["flops"] / 256
    masked = row_of(capsys, *options, "--packed", "--attention", "eager")
    assert packed["losses"] == pytest.approx(masked["losses"], rel=1e-5)


def test_the_balanced_router_deals_slots_out_in_turn():
    recipe = _recipe.read_recipe(_shipped.find_recipe("glm-4.7-flash"))
    config = _text_config.read_text_config(path_of("glm-4.7-flash"), None, 6, tiny=True)
    model = _job.prepare(recipe, config, torch.device("cpu"), "eager", None).model
    _distribute._materialize(model, 0, torch.device("cpu"), None)
    calls = []
    for experts in model.experts().values():
        experts.register_forward_pre_hook(lambda _module, arguments: calls.append(arguments))
    model(_data.Batch(torch.randint(256, (1, 3)), None))
    [(_, ids, weights)] = calls
    assert ids.tolist() == [[0, 1, 2, 3], [4, 5, 0, 1], [2, 3, 4, 5]]
    assert weights.unique().tolist() == [0.25]


@pytest.mark.parametrize("experts", ["moekit", "eager"])
def test_adapters_have_the_recipes_type(experts):
    recipe = _recipe.read_recipe(_shipped.find_recipe("minimax-m2.5-lora"))
    config = _text_config.read_text_config(_shipped.find_config(recipe, None), None, None, tiny=True)
    model = _job.prepare(recipe, config, torch.device("cpu"), experts, None).model
    assert {tensor.dtype for tensor in model.parameters() if tensor.requires_grad} == {torch.bfloat16}


def test_two_processes_train_as_one(tmp_path, capsys):
    # A high rate, so that a wrong gradient shows in the next loss.
    recipe = recipe_with(tmp_path, "glm-4.7-flash", "optimizer: {lr: 1e-1, eps: 1e-1}")
    options = [recipe, *EXACT, "--packed", "--router", "real", "--global-batch", "8"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*launcher, *rendezvous, "-m", "moekit.train_bench", *options, "--ep", "2", "--json", "-"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    two, one = json.loads(process.stdout), row_of(capsys, *options)
    assert (two["method"]["devices"], two["method"]["parallelism"]) == (2, "FSDP2 2, EP 2")
    row = two["results"][0]
    assert row["losses"] == pytest.approx(one["losses"], rel=1e-5)
    assert row["tflops"] == pytest.approx(one["flops"] / row["step_seconds"] / 2e12)


def test_compare_reads_the_results(tmp_path, capsys):
    found = results(capsys, "minimax-m2.5", *EXACT, "--experts-implementation", "eager")
    row = found["results"][0]
    row["spread"] = 0.01
    files = {
        "old": found,
        "slow": found | {"results": [row | {"time_us": 2 * row["time_us"], "kernel": "other"}]},
        "packed": results(capsys, "minimax-m2.5", *EXACT, "--packed"),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    same, slow, packed = (run_program("compare", tmp_path / "old", tmp_path / name) for name in files)
    assert (same.returncode, slow.returncode, packed.returncode) == (0, 1, 2)
    assert "SLOWER (eager became other)" in slow.stdout
    assert "4 packed rows of 32 tokens" in packed.stderr
    assert "has no plots" in run_program("report", tmp_path / "old", "--output", "-").stderr


def test_a_run_that_diverges_fails(tmp_path, capsys):
    recipe = recipe_with(tmp_path, "minimax-m2.5", "optimizer: {lr: 1e38}")
    row = results(capsys, recipe, *EXACT, "--experts-implementation", "eager", code=1)["results"][0]
    assert row["status"] == "failed"
    assert "time_us" not in row
