"""The training benchmark in several real processes, whose losses must be those of one."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

import pytest

from flops_support import path_of
from moekit.train_bench import _steps
from moekit.train_bench._cli import main
from rank_pool import RankPool
from run_support import moekit as run_program
from train_bench_support import recipe_with, refusal, results, row_of

pytestmark = pytest.mark.usefixtures("one_thread")

# With this epsilon, Adam follows a gradient's size too. With this rate, a wrong one shows in the next loss.
SENSITIVE = "optimizer: {lr: 1e-1, eps: 1e-1}"
SENSITIVE_LORA = "optimizer: {lr: 1, eps: 1e-1}"
EXACT = "--tiny --dtype fp32"


@dataclass
class Case:
    recipe: str
    parallelism: str | None
    sizes: str
    options: str = ""
    schedule: str = ""


def looped(stages, schedule="interleaved1f1b"):
    return f"PP 2 ({schedule}, {stages} stages, microbatches of 1)"


CASES = {
    "fsdp2": Case("glm-4.7-flash", "FSDP2 4", "--ep 1", "--packed --global-batch 8"),
    "fsdp2_lora": Case("qwen3.5-35b-lora", "FSDP2 4", "--ep 1"),
    "fsdp2_peft": Case("minimax-m2.5-lora", "FSDP2 4", "", "--experts-implementation eager"),
    "ddp": Case("minimax-m2.5", None, "--strategy ddp", "--global-batch 8"),
    "ep": Case("gpt-oss-120b", "FSDP2 4, EP 4", "--ep 4", "--packed"),
    "ep_fsdp2": Case("mistral-small-4", "FSDP2 4, EP 2", "--ep 2", "--global-batch 8"),
    "ep_fsdp2_one_expert_each": Case("minimax-m2.5", "FSDP2 4, EP 2", "--ep 2 --pp 1", "--experts 2"),
    "ep_fsdp2_lora": Case("kimi-k2.5-lora", "FSDP2 4, EP 2", "--ep 2 --pp 1"),
    "ep_ddp": Case("glm-4.7-flash", "DDP 4, EP 2", "--ep 2 --strategy ddp"),
    "pp": Case(
        "glm-4.7-flash",
        "FSDP2 1, PP 4 (1f1b, 4 stages, microbatches of 1)",
        "--pp 4",
        "--layers 5 --local-batch 4",
    ),
    "pp_fsdp2": Case("qwen3.5-35b", f"FSDP2 2, {looped(2, '1f1b')}", "--pp 2", "--packed --global-batch 8"),
    "pp_ep": Case("step-3.5-flash", f"FSDP2 2, EP 2, {looped(4)}", "--ep 2", "--layers 4 --global-batch 8"),
    "pp_ep_vision_language": Case(
        "qwen3-vl-235b", f"FSDP2 2, EP 2, {looped(4)}", "--ep 2 --pp 2", "--layers 4"
    ),
    "pp_ep_lora": Case("glm-5-lora", f"FSDP2 2, EP 2, {looped(4)}", "--ep 2 --pp 2", "--layers 4 --packed"),
    "pp_ep_ddp_lora": Case(
        "nemotron-3-super-lora", f"DDP 2, EP 2, {looped(2, '1f1b')}", "--ep 2 --pp 2 --strategy ddp"
    ),
    **{
        schedule: Case(
            "minimax-m2.5",
            f"FSDP2 2, EP 2, {looped(count, schedule)}",
            "--ep 2",
            f"--layers {count} --no-checkpointing",
            schedule,
        )
        for schedule, count in (("gpipe", 2), ("loopedbfs", 4), ("interleavedzerobubble", 4))
    },
}


@pytest.fixture
def four():
    """New for each test, as the groups of a run's meshes outlive it, and each has a thread that polls."""
    with RankPool(4) as pool:
        yield pool


def run(_rank, arguments):
    """The exit code, what was printed and the JSON, and the bytes of weights that this rank held."""
    held = []
    optimizer = _steps._optimizer

    def weigh(share, settings):
        tensors = [tensor for stage in share.stages.values() for tensor in stage.parameters()]
        held.extend(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors)
        return optimizer(share, settings)

    with (
        contextlib.redirect_stdout(io.StringIO()) as found,
        contextlib.redirect_stderr(io.StringIO()) as printed,
        mock.patch.object(_steps, "_optimizer", weigh),
    ):
        code = main([*map(str, arguments), "--json", "-"])
    return code, printed.getvalue(), json.loads(found.getvalue() or "{}"), sum(held)


def found_by(pool, *arguments):
    answers = pool.run(run, arguments)
    assert [code for code, *_ in answers] == [0] * pool.size, answers[0][1]
    return answers[0][2] | {"printed": answers[0][1], "held": [held for *_, held in answers]}


def sensitive_recipe(folder, name, replacing=("", "")):
    path = recipe_with(folder, name, SENSITIVE_LORA if name.endswith("lora") else SENSITIVE, replacing)
    # Half the layers then fill the stages.
    path.write_text(path.read_text().replace("layers_per_stage: 2", "layers_per_stage: 1"))
    return path


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_four_processes_train_as_one(four, case, tmp_path, capsys):
    recipe = sensitive_recipe(
        tmp_path, case.recipe, ("interleaved1f1b", case.schedule) if case.schedule else ("", "")
    )
    batch = "" if "PP" in (case.parallelism or "") else "--local-batch 1"
    options = [recipe, *f"{EXACT} --device cpu --router real {batch} {case.options}".split()]
    found = found_by(four, *options, *case.sizes.split())
    row, one = found["results"][0], row_of(capsys, *options)
    assert found["method"]["parallelism"] == case.parallelism
    assert row["losses"] == pytest.approx(one["losses"], rel=1e-6)
    assert (row["kernel"], row["flops"]) == (one["kernel"], one["flops"])
    assert row["tflops"] == pytest.approx(one["flops"] / row["step_seconds"] / 4e12)
    if case.parallelism and case.parallelism.startswith("FSDP2"):
        adapters = found["shape"]["trainable_params"] * case.recipe.endswith("lora")
        assert sum(found["held"]) == pytest.approx(4 * (found["shape"]["total_params"] + adapters), rel=1e-3)


def test_a_recipes_own_sizes_run_and_compare_reads_the_results(four, tmp_path, capsys):
    recipe = sensitive_recipe(tmp_path, "minimax-m2.5", ("ep_size: 32", "ep_size: 2"))
    options = [recipe, "--tiny", "--layers", "4", "--device", "cpu"]
    found, one = found_by(four, *options), results(capsys, *options)
    assert found["method"]["parallelism"] == f"FSDP2 2, EP 2, {looped(4)}"
    assert found["ignored_keys"] == ["benchmark.num_nodes"]
    assert found["results"][0]["losses"] == pytest.approx(one["results"][0]["losses"], rel=2**-8)
    # As a release without this key saved it.
    del one["method"]["parallelism"]
    for name, content in (("one", one), ("four", found)):
        (tmp_path / name).write_text(json.dumps(content))
    compared = run_program("compare", tmp_path / "one", tmp_path / "four")
    assert compared.returncode in (0, 1), compared.stderr
    assert "devices was 1, and is 4" in compared.stdout + compared.stderr


def test_sizes_that_do_not_suit_the_processes_are_named(four):
    found = found_by(four, "glm-4.7-flash", *EXACT.split(), "--device", "cpu", "--local-batch", "1")
    assert found["method"]["parallelism"] == "FSDP2 4"
    assert "do not apply: ep_size, 8, must divide the 4 GPUs" in found["printed"]
    assert "distributed.ep_size" in found["ignored_keys"]


def test_a_tied_head_is_sharded_once_and_not_pipelined(four, tmp_path, capsys):
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(json.loads(path_of("llama-3.1-8b").read_text()) | {"tie_word_embeddings": True})
    )
    options = [
        sensitive_recipe(tmp_path, "glm-4.7-flash"),
        "--config",
        config,
        *EXACT.split(),
        "--local-batch",
        "1",
        "--device",
        "cpu",
    ]
    losses = found_by(four, *options)["results"][0]["losses"]
    assert losses == pytest.approx(row_of(capsys, *options)["losses"], rel=1e-6)
    assert "cannot tie the head" in refusal(capsys, *options, "--pp", "2")


def test_a_stage_may_have_no_adapter_and_no_experts(four, tmp_path, capsys):
    recipe = sensitive_recipe(tmp_path, "glm-4.7-flash-lora", ('["*"]', '["experts"]'))
    options = [recipe, *EXACT.split(), "--device", "cpu"]
    row, one = found_by(four, *options, "--pp", "2", "--ep", "2")["results"][0], row_of(capsys, *options)
    assert row["losses"] == pytest.approx(one["losses"], rel=1e-6)
    assert row["kernel"] == one["kernel"]


@pytest.mark.parametrize("name", ["glm-4.7-flash", "nemotron-3-super-lora"])
def test_one_process_can_shard_over_itself(name, capsys, device, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    options = [
        name,
        "--tiny",
        "--device",
        device,
        "--steps",
        "2",
        "--global-batch",
        "2",
        "--attention",
        "eager",
    ]
    found = results(capsys, *options, "--strategy", "fsdp2")
    assert found["method"]["parallelism"] == "FSDP2 1"
    assert found["results"][0]["losses"] == pytest.approx(row_of(capsys, *options)["losses"], rel=2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm-4.7-flash", "minimax-m2.5-lora"])
def test_two_processes_on_a_gpu_train_as_one(name, tmp_path, capsys):
    options = [sensitive_recipe(tmp_path, name), *EXACT.split(), "--device", "cuda", "--router", "real"]
    with RankPool(2, gpu=True) as two:
        found = found_by(two, *options, "--ep", "2")
    assert found["method"]["parallelism"] == "FSDP2 2, EP 2"
    assert found["results"][0]["losses"] == pytest.approx(row_of(capsys, *options)["losses"], rel=1e-5)
