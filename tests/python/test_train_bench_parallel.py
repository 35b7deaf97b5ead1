"""The training benchmark in several real processes, whose losses must be those of one."""

import contextlib
import io
import json
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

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
    """The JSON and what was printed; and this rank's bytes of weights, and its squares of each gradient."""
    held, squares = [], {}
    make_optimizer = _steps._optimizer

    def watched(share, settings):
        tensors = {name: t for stage in share.stages.values() for name, t in stage.named_parameters()}
        held.extend(own_part(tensor).nbytes for tensor in tensors.values())

        def measure(*_):
            for name, tensor in tensors.items():
                if tensor.grad is not None:
                    square = own_part(tensor.grad).double().square().sum().item()
                    squares[name.removeprefix("module.")] = square / copies_of(name, tensor)

        optimizer = make_optimizer(share, settings)
        optimizer.register_step_pre_hook(measure)
        return optimizer

    with (
        contextlib.redirect_stdout(io.StringIO()) as found,
        contextlib.redirect_stderr(io.StringIO()) as printed,
        mock.patch.object(_steps, "_optimizer", watched),
    ):
        assert main([*map(str, arguments), "--json", "-"]) == 0, printed.getvalue()
    return json.loads(found.getvalue() or "{}") | {
        "printed": printed.getvalue(),
        "held": sum(held),
        "squares": squares,
    }


def own_part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies_of(name, tensor):
    if isinstance(tensor, DTensor):
        return tensor.device_mesh.size(0) if tensor.placements[0].is_replicate() else 1
    return dist.get_world_size() if name.startswith("module.") else 1


def found_by(pool, *arguments):
    answers = pool.run(run, arguments)
    squares = Counter()
    for answer in answers:
        squares.update(answer["squares"])
    return answers[0] | {"held": sum(answer["held"] for answer in answers), "squares": dict(squares)}


def assert_trains_as_one(found, options, limit=1e-6):
    """The loss hardly shows the gradients of tiny experts, so those of the last step are compared too."""
    one = run(0, options)
    row, expected = found["results"][0], one["results"][0]
    assert row["losses"] == pytest.approx(expected["losses"], rel=limit)
    assert found["squares"] == pytest.approx(one["squares"], rel=100 * limit, abs=1e-20)
    assert (row["kernel"], row["flops"]) == (expected["kernel"], expected["flops"])


def sensitive_recipe(folder, name, replacing=("", "")):
    path = recipe_with(folder, name, SENSITIVE_LORA if name.endswith("lora") else SENSITIVE, replacing)
    # Half the layers then fill the stages.
    path.write_text(path.read_text().replace("layers_per_stage: 2", "layers_per_stage: 1"))
    return path


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_four_processes_train_as_one(four, case, tmp_path):
    recipe = sensitive_recipe(
        tmp_path, case.recipe, ("interleaved1f1b", case.schedule) if case.schedule else ("", "")
    )
    batch = "" if "PP" in (case.parallelism or "") else "--local-batch 1"
    options = [recipe, *f"{EXACT} --device cpu --router real {batch} {case.options}".split()]
    found = found_by(four, *options, *case.sizes.split())
    row = found["results"][0]
    assert found["method"]["parallelism"] == case.parallelism
    assert_trains_as_one(found, options)
    assert row["tflops"] == pytest.approx(row["flops"] / row["step_seconds"] / 4e12)
    if case.parallelism and case.parallelism.startswith("FSDP2"):
        adapters = found["shape"]["trainable_params"] * case.recipe.endswith("lora")
        assert found["held"] == pytest.approx(4 * (found["shape"]["total_params"] + adapters), rel=1e-3)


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
    assert_trains_as_one(found_by(four, *options), options)
    assert "cannot tie the head" in refusal(capsys, *options, "--pp", "2")


def test_a_stage_may_have_no_adapter_and_no_experts(four, tmp_path):
    recipe = sensitive_recipe(tmp_path, "glm-4.7-flash-lora", ('["*"]', '["experts"]'))
    options = [recipe, *EXACT.split(), "--device", "cpu"]
    assert_trains_as_one(found_by(four, *options, "--pp", "2", "--ep", "2"), options)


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
def test_two_processes_on_a_gpu_train_as_one(name, tmp_path):
    options = [sensitive_recipe(tmp_path, name), *EXACT.split(), "--device", "cuda", "--router", "real"]
    with RankPool(2, gpu=True) as two:
        found = found_by(two, *options, "--ep", "2")
    assert found["method"]["parallelism"] == "FSDP2 2, EP 2"
    assert_trains_as_one(found, options, 1e-5)
