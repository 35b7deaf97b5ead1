"""The training benchmark's inputs: recipes, cut-down configs and dry runs."""

import json
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moekit
from flops_support import CONFIGS, path_of
from moekit.train_bench._cli import main
from moekit.train_bench._layout import lay_out, lay_out_run
from moekit.train_bench._recipe import read_recipe
from moekit.train_bench._shipped import find_config
from moekit.train_bench._text_config import read_text_config
from train_bench_support import FOLDER, RECIPES, recipe_with, refusal, results

pytestmark = pytest.mark.usefixtures("one_thread")

IN_AUTOMODELS_STYLE = """
recipe: Benchmark
benchmark:
  warmup_steps: 1
  peak_tflops: 312  # A100
  nsys_ranks: []
step_scheduler: {global_batch_size: 16, local_batch_size: 2, max_steps: 3}
distributed:
  ep_size: 8
  dp_size: none
model:
  _target_: planted.build
  config:
    _target_: planted.config
    pretrained_model_name_or_path: some/model
  backend: {experts: gmm, fake_balanced_gate: true}
dataset: {seq_len: 16}
packed_sequence: {packed_sequence_size: 0}
peft: {target_modules: ["*_proj"], exclude_modules: "*.o_proj", dim: 4, alpha: 8, dropout: 0.1}
optimizer:
  _target_: planted.Optimizer
  eps: 1e-6
  betas: [0.8, 0.9]
"""


def test_every_recipe_is_shipped(capsys):
    assert main(["--list"]) == 0
    assert capsys.readouterr().out.split() == RECIPES
    assert len(RECIPES) == 20


def test_ignored_keys_are_named_and_targets_are_not_imported(tmp_path, capsys, monkeypatch):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(IN_AUTOMODELS_STYLE)
    assert "give its config.json with --config" in refusal(capsys, recipe)
    output = tmp_path / "out.json"
    options = [recipe, "--config", path_of("llama-3.1-8b"), "--tiny", "--device", "cpu", "--json", output]
    assert main(list(map(str, options))) == 0
    assert "planted" not in sys.modules
    found = json.loads(output.read_text())
    assert found["ignored_keys"] == [
        *("recipe", "benchmark.nsys_ranks", "distributed.dp_size", "model._target_", "model.config._target_"),
        *("model.backend.experts", "peft.dropout", "optimizer._target_", "distributed.ep_size"),
    ]
    printed = capsys.readouterr().out
    assert all(key in printed for key in found["ignored_keys"])
    # Six matrices of 64 × 64, without o_proj.
    assert found["shape"]["trainable_params"] == 6 * 4 * 128
    optimizer = read_recipe(recipe).optimizer
    assert (optimizer.eps, optimizer.betas) == (1e-6, (0.8, 0.9))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = recipe_with(tmp_path, "glm-5-lora")
    expected = read_recipe(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_recipe(path) == expected


@pytest.mark.parametrize(
    ("more", "replacing", "message"),
    [
        ("", ("seq_len: 4096", "seq_len: 4k"), "'dataset.seq_len' must be an integer from 1"),
        ("", ("seq_len: 4096", "seq_len: {a: 1}"), "'dataset.seq_len' must be a value, got a section"),
        ("", ("max_steps: 30", "steps: 30"), "'step_scheduler.max_steps' is missing"),
        ("", ("max_steps: 30", "max_steps: 10"), "leave none of the 10 steps"),
        ("", ("peak_tflops: 989", "peak_tflops: 0"), "the peak must be"),
        ("", ("gate: true", "gate: 1"), "must be true or false, got 1"),
        ("dataset: {seq_len: 8}", ("", ""), "repeats the key 'dataset'"),
        ("optimizer: {lr: .nan}", ("", ""), "'optimizer.lr' must be a number"),
        ("peft: true", ("", ""), "'peft' must be a section"),
        ("x: [", ("", ""), "is not valid YAML"),
        ("x: !!python/name:os.getcwd", ("", ""), "is not valid YAML"),
        ("x: " + "[" * 40 + "]" * 40, ("", ""), "more than 32 levels"),
        ("x: &x {y: *x}", ("", ""), "its aliases pass 32 levels"),
        ("x: &x 1\ny: [" + "*x, " * 40 + "]", ("", ""), "32 aliases"),
        ("#" * 70_000, ("", ""), "larger than the limit"),
    ],
    ids=range(15),
)
def test_bad_recipes_are_refused(tmp_path, capsys, more, replacing, message):
    assert message in refusal(capsys, recipe_with(tmp_path, "glm-5", more, replacing), "--dry-run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.yaml", "neither a file nor a shipped recipe"),
        ("glm-5 --device cpu", "cut it down with --layers"),
        ("glm-5 --device cpu --tiny --seq-len 500000000 --local-batch 4", "the run needs at least"),
        ("glm-5 --global-batch 1000000", "the limit is 2147483647"),
        ("glm-5 --layers 1", "--layers must be from 2, which keeps a layer of each kind, to 78"),
        ("glm-5 --experts 257", "at most the model's 256"),
        ("glm-5 --tiny --global-batch 3", "must divide global_batch_size, 3"),
        ("glm-5 --tiny --json /", "cannot write the results"),
        ("glm-5 --tiny --ep 2", "ep_size, 2, must divide the 1 GPUs"),
        ("glm-5 --tiny --ep 2 --experts-implementation eager", "needs moekit's experts, and not eager"),
        ("glm-5 --tiny --pp 2", "2, must divide the 1 GPUs"),
        ("glm-5 --dry-run --gpus 6", "4, must divide the 6 GPUs"),
        (
            "glm-5 --dry-run --ep 48",
            "of a pipeline stage; ep_size, 48, must divide the 256",
        ),
        ("glm-5 --dry-run --local-batch 2", "too few to fill 4 pipeline ranks"),
        ("glm-5 --dry-run --layers 8 --gpus 4 --pp 4", "needs at least 2 stages on each"),
    ],
)
def test_bad_options_are_refused(capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split())


def test_a_run_refuses_stages_and_sizes_that_only_a_plan_can_have():
    recipe = read_recipe(FOLDER / "glm-5.yaml")
    config = read_text_config(find_config(recipe, None), None, None, tiny=False)
    with pytest.raises(ValueError, match="planned by --dry-run, but not run"):
        lay_out_run(recipe, replace(recipe.cluster, tp=2), config, "moekit")
    start = lay_out_run(recipe, recipe.cluster, config, "moekit").stages[1].start
    config.layers[start] = tuple(block for block in config.layers[start] if block != "indexer")
    with pytest.raises(ValueError, match=f"no stage can start at layer {start}"):
        lay_out_run(recipe, recipe.cluster, config, "moekit")


def test_a_router_that_cannot_be_balanced_is_refused(capsys):
    assert "use --router real" in refusal(capsys, "glm-5", "--tiny", "--config", path_of("llama-4-scout"))


def test_adapters_whose_flops_cannot_be_counted_are_refused(tmp_path, capsys):
    recipe = recipe_with(tmp_path, "glm-4.7-lora", replacing=('["*"]', '["*.0.self_attn.q_proj"]'))
    assert "must treat modules of one name alike" in refusal(capsys, recipe, "--tiny", "--dry-run")


@given(name=st.sampled_from(CONFIGS), layers=st.integers(4, 24), experts=st.integers(2, 8))
def test_a_cut_keeps_every_kind_of_layer(name, layers, experts):
    whole = moekit.flops(path_of(name))
    has_experts = any("experts" in layer for layer in whole["layers"])
    config = read_text_config(path_of(name), layers, experts if has_experts else None, tiny=False)
    cut = moekit.flops(config.fields)
    assert len(cut["layers"]) == layers
    assert set(map(tuple, cut["layers"])) == set(map(tuple, whole["layers"]))
    assert config.top_k <= config.experts == experts * has_experts


def test_a_cut_keeps_the_proportions():
    config = read_text_config(path_of("deepseek-v3"), 5, 12, tiny=False)
    assert ["experts" in layer for layer in config.layers] == [False, True, True, True, True]
    assert "8 groups become one" in config.notes[-1]
    config = read_text_config(path_of("qwen3.5-35b-a3b"), 8, None, tiny=False)
    assert config.fields["layer_types"] == (["linear_attention"] * 3 + ["full_attention"]) * 2


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipes_sizes_fit_together(name):
    recipe = read_recipe(FOLDER / f"{name}.yaml")
    config = read_text_config(find_config(recipe, None), None, None, tiny=False)
    layout = lay_out(recipe, recipe.cluster, config)
    assert layout.dp * layout.accumulation * recipe.local_batch == recipe.global_batch
    assert len(layout.stages) % recipe.cluster.pp == 0
    assert recipe.ignored_keys == ()


@pytest.mark.parametrize("name", ["step-3.5-flash", "glm-5", "mistral-small-4-lora", "gpt-oss-120b"])
def test_the_stages_hold_the_whole_model(name, capsys):
    recipe = read_recipe(FOLDER / f"{name}.yaml")
    planned = results(capsys, name, "--dry-run")
    counts = moekit.flops(find_config(recipe, None), lora_rank=32, moe_rank_scaling=True)
    stages = planned["stages"]
    assert [layer for stage in stages for layer in stage["layers"]] == list(range(len(counts["layers"])))
    params = counts["total_params"] + counts["trainable_params"] * (recipe.lora is not None)
    assert sum(stage["params"] for stage in stages) == params
    held = sum(rank["weights"] for rank in planned["memory_bytes"]) * planned["dp"]
    assert held == pytest.approx(2 * params, rel=1e-4)


def test_a_dry_run_of_a_vision_language_model(capsys):
    planned = results(capsys, "qwen3-vl-235b", "--dry-run")
    assert [planned[key] for key in ("gpus", "dp", "pp", "ep", "accumulation")] == [256, 64, 4, 32, 4]
    # 94 layers in pairs are 47 stages, rounded down to a multiple of 4.
    first, *_, last = stages = planned["stages"]
    assert [len(stage["layers"]) for stage in stages] == [3] * 6 + [2] * 38
    assert (first["input"], first["output"]) == ([1, 4096], [1, 4096, 4096])
    assert (last["rank"], last["output"]) == (3, [1, 4096, 151936])
    assert planned["expert_shapes"]["down_proj"][0] == 4
