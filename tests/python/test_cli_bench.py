import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/moekit"
SMALL = ["--experts", "8", "--top-k", "2", "--hidden", "512", "--inter", "512"]
QUICK = ["--time-ms", "1"]


def moekit(*arguments):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, timeout=300)


def bench(*arguments):
    process = moekit("bench", *arguments, *QUICK, "--json", "-")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_a_row_has_a_checked_time_and_its_rates(device):
    report = bench(*SMALL, "--device", device, "--tokens", "1,64")
    assert (report["format_version"], report["complete"]) == (1, True)
    assert report["environment"]["device"].startswith(device)
    assert [row["tokens"] for row in report["results"]] == [1, 64]
    row = report["results"][0]
    assert (row["status"], row["format"], row["activation"]) == ("ok", "bf16", "swiglu")
    assert row["kernel"] in moekit("info").stdout.split()
    assert row["error"] < 1e-2
    assert row["experts_touched"] == 2
    assert row["tflops"] * row["time_us"] * 1e6 == pytest.approx(3_145_728)
    assert row["gb_per_s"] * row["time_us"] * 1e3 == pytest.approx(3_147_776)
    assert row["cold"]
    assert row["weight_copies"] * row["bytes"] >= 2 * report["environment"]["cache_bytes"]


def test_every_tactic_gets_a_time_or_a_reason(device):
    rows = bench(*SMALL, "--device", device, "--tokens", "8", "--tactic", "all")["results"]
    assert len(rows) > 1
    for row in rows:
        if row["status"] == "ok":
            assert row["kernel"] == row["tactic"]
        else:
            assert (row["status"], row["time_us"]) == ("skipped", None)
            assert row["reason"]


@pytest.mark.parametrize(
    ("layout", "weight_format", "activation"),
    [
        ("default", "fp32", "situ:gate_cap=4,up_cap=25"),
        ("transposed", "fp16", "relu2"),
        ("interleaved", "bf16", "geglu"),
        ("transposed_interleaved", "bf16", "clamped_swiglu:alpha=1.702,beta=1,limit=7"),
    ],
)
def test_options_reach_the_result(device, layout, weight_format, activation):
    options = ["--layout", layout, "--format", weight_format, "--activation", activation, "--bias"]
    report = bench(*SMALL, "--device", device, *options, "--tokens", "8")
    (row,) = report["results"]
    assert (row["status"], row["format"], row["activation"]) == ("ok", weight_format, activation)
    assert (report["shape"]["layout"], report["shape"]["bias"]) == (layout, True)


@pytest.mark.parametrize("model", ["gpt_oss_20b", str(ROOT / "tests/data/configs/gpt-oss-20b.json")])
def test_a_model_is_cut_into_a_shard(model):
    report = bench("--model", model, "--tp", "5", "--ep", "8", "--tokens", "8", "--device", "cpu")
    shape = report["shape"]
    assert [shape[key] for key in ("experts", "top_k", "hidden", "inter")] == [4, 4, 2880, 576]
    assert shape["bias"]
    assert report["results"][0]["activation"].startswith("clamped_swiglu")


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ("deepseek-v3.2", [], "fp8 weights, bf16 io, fp8_block_e8m0 inputs"),
        ("kimi-k2.5", [], "int4 weights, bf16 io, groups of 32"),
        ("deepseek-v3.2", ["--format", "bf16"], "bf16 (not the checkpoint's fp8)"),
    ],
)
def test_a_quantised_config_gives_the_default_format(config, options, expected):
    model = ROOT / f"tests/data/configs/{config}.json"
    process = moekit("bench", "--model", model, *SMALL, *QUICK, "--tokens", "1", "--device", "cpu", *options)
    assert process.returncode == 0, process.stderr
    assert expected in process.stdout
    assert ("not the checkpoint's" in process.stdout) == bool(options)


def test_a_tactic_list_and_a_hot_routing():
    tactics = "cpu,cpu.baseline,cpu"
    rows = bench(*SMALL, "--device", "cpu", "--tokens", "4", "--tactic", tactics, "--hot", "1")["results"]
    assert [(row["tactic"], row["experts_touched"]) for row in rows] == [("cpu", 2), ("cpu.baseline", 2)]


def test_the_seed_decides_the_work():
    def touched(seed):
        return bench(*SMALL, "--tokens", "3", "--seed", seed)["results"][0]["experts_touched"]

    assert touched("1") == touched("1") != touched("2")


def test_a_killed_run_keeps_its_finished_rows(tmp_path):
    output = tmp_path / "results.json"
    command = [PROGRAM, "bench", *SMALL, "--tokens", ",".join(["1"] * 200), "--json", output]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        rows = (line for line in process.stdout if "(auto)" in line)
        next(rows)
        next(rows)
        process.kill()
    report = json.loads(output.read_text())
    assert not report["complete"]
    assert report["results"][0]["status"] == "ok"


def test_a_pipe_gets_one_document():
    reader, writer = os.pipe()
    command = [PROGRAM, "bench", *SMALL, *QUICK, "--tokens", "1,2", "--json", f"/dev/fd/{writer}"]
    subprocess.run(command, pass_fds=[writer], capture_output=True, check=True)
    os.close(writer)
    with open(reader) as pipe:
        assert len(json.load(pipe)["results"]) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--experts is missing"),
        (SMALL[:-2], "--inter is missing"),
        (["--model", "no_such_model"], "no_such_model"),
        (["--model", "mixtral_8x7b", "--top-k", "9"], "more than the 8 experts"),
        (["--model", "mixtral_8x7b", "--hidden", "4294967360"], "--hidden must be from 1"),
        (["--model", "qwen3_30b", "--hidden", "1048576", "--inter", "1048576"], "the run needs"),
        ([*SMALL, "--tp", "3"], "--tp 3 does not divide"),
        ([*SMALL, "--ep", "3"], "--ep 3 does not divide"),
        ([*SMALL, "--ep", "0"], "--ep must be from 1"),
        ([*SMALL, "--tokens", "1,0"], "--tokens must be from 1"),
        ([*SMALL, "--tokens", "4k"], "--tokens needs an integer, got '4k'"),
        ([*SMALL, "--tokens", "9" * 30], "--tokens is out of range"),
        ([*SMALL, "--format", "fp7"], "unknown weight format 'fp7'"),
        ([*SMALL, "--layout", "interleaved", "--activation", "relu2"], "relu2 has no gate"),
        ([*SMALL, "--layout", "sideways"], "got 'sideways'"),
        ([*SMALL, "--tactic", "auto,fastest"], "unknown tactic 'fastest'"),
        ([*SMALL, "--device", "cuda:99"], "cannot use cuda:99"),
        ([*SMALL, "--hot", "nan"], "--hot must be from 0 to 1"),
        ([*SMALL, "--time-ms", "0"], "--time-ms must be above 0"),
        ([*SMALL, "--colour"], "--colour"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, arguments, cause):
    output = tmp_path / "results.json"
    output.write_text("old")
    process = moekit("bench", *arguments, "--json", output)
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_unwritable_output_is_refused_before_anything_runs(tmp_path):
    process = moekit("bench", *SMALL, "--json", tmp_path / "absent/results.json")
    assert (process.returncode, process.stdout) == (2, "")
    assert "absent/results.json" in process.stderr


def test_info_and_help():
    info = moekit("info")
    assert info.returncode == 0
    assert info.stdout.startswith(moekit("--version").stdout.strip())
    assert ["cpu.baseline", "fp32", "fp16", "bf16"] in [line.split() for line in info.stdout.splitlines()]
    assert moekit("bench", "--help").returncode == 0
    assert moekit().returncode == moekit("bnech").returncode == 2
