import csv
import json
import os
import subprocess

import pytest

from bench_support import FORMATS, QUICK, ROOT, SMALL, bench
from run_support import PROGRAM, moekit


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


def test_a_fused_shared_expert_is_one_more_expert():
    report = bench(
        "--model", "glm5_tp4", "--hidden", "256", "--inter", "64", "--tokens", "1", "--device", "cpu"
    )
    assert (report["shape"]["experts"], report["shape"]["top_k"]) == (257, 9)
    assert report["results"][0]["experts_touched"] == 9


def test_the_format_axis_runs_every_format(device):
    options = ["--search", "format", "--group-size", "64", "--zero-points", "--tokens", "8"]
    rows = bench(*SMALL, "--device", device, *options)["results"]
    assert [(row["format"], row["status"]) for row in rows] == [(name, "ok") for name in FORMATS]
    assert all(f"({row['format']} as " in row["kernel"] for row in rows[3:])
    assert {row["format"] for row in rows if row["input_format"] != "plain"} == {"fp8"}
    assert [(row["group_size"], row["zero_points"]) for row in rows[-3:]] == [
        (None, False),
        ("64", False),
        ("64", True),
    ]
    assert [row["rank"] for row in sorted(rows, key=lambda row: row["time_us"])] == list(range(1, 12))


def test_a_search_is_the_product_of_its_axes_and_says_what_cannot_run():
    shape = ["--experts", "6", *SMALL[2:], "--tp", "4", "--tokens", "2"]
    axes = ["--search", "backend,parallel", "--format", "bf16,fp8", "--input-format", "fp8_token"]
    process = moekit("bench", *shape, *axes, *QUICK, "--device", "cpu", "--json", "-")
    assert process.returncode == 0
    report = json.loads(process.stdout)
    rows = report["results"]
    timed = [
        (row["tp"], row["ep"], row["experts"], row["inter"], row["tactic"]) for row in rows if row["rank"]
    ]
    assert timed == [(*split, name) for split in [(4, 1, 6, 128), (2, 2, 3, 256)] for name in ["auto", "cpu"]]
    reasons = {(row["format"], row["ep"]): row["reason"] for row in rows if row["status"] == "skipped"}
    assert "--ep 4 does not divide" in reasons["fp8", 4]
    assert "fp8_token does not go with bf16" in reasons["bf16", 1]
    assert report["method"]["busiest_shard"]
    assert "vs best" in process.stderr


def test_a_row_says_who_chose_its_kernel():
    rows = bench(*SMALL, "--device", "cpu", "--tokens", "2", "--tactic", "auto,cpu.baseline")["results"]
    assert [(row["origin"], row["tuned"]) for row in rows] == [("cost_model", False), ("forced", False)]


@pytest.mark.parametrize("launch", [[], ["--eager"], ["--no-worker"]])
def test_stages(device, launch):
    report = bench(*SMALL, "--device", device, "--tokens", "512", *launch)
    assert report["method"]["launch"] == ("graph" if device == "cuda" and launch != ["--eager"] else "eager")
    names = [stage["name"] for stage in report["results"][0]["stages"] if stage["time_us"] > 0]
    assert names[-1] == "combine"
    assert names == ["sort", "gemm 1", "gemm 2", "combine"] or (device == "cuda" and len(names) >= 3)


def test_stages_can_be_skipped():
    assert bench(*SMALL, "--tokens", "1", "--no-stages")["results"][0]["stages"] == []


def test_ceilings_are_measured_and_can_be_reused(device, tmp_path):
    saved = tmp_path / "first.json"
    shape = ["bench", *SMALL, "--device", device, "--time-ms", "1"]
    assert moekit(*shape, "--tokens", "1", "--json", saved).returncode == 0
    first = json.loads(saved.read_text())
    assert first["ceilings"]["read_gb_per_s"] > 0
    assert first["ceilings"]["tflops"] or "cuBLAS" in first["ceilings"]["missing"]

    first["ceilings"] = {"read_gb_per_s": 1000, "tflops": {"fp32": 10, "bf16": 10}, "missing": None}
    saved.write_text(json.dumps(first))
    second = json.loads(moekit(*shape, "--tokens", "1,512", "--ceilings", saved, "--json", "-").stdout)
    assert second["ceilings"] == first["ceilings"]
    few, many = second["results"]
    assert (few["bound"], few["floor_us"]) == ("memory", pytest.approx(3.147776))
    assert (many["bound"], many["floor_us"]) == ("compute", pytest.approx(161.0612736))
    assert many["share"] == pytest.approx(161.0612736 / many["time_us"])

    first["environment"]["device_name"] = "Abacus"
    saved.write_text(json.dumps(first))
    refused = moekit(*shape, "--ceilings", saved)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "device_name was Abacus" in refused.stderr


def test_the_csv_has_the_rows_of_the_json_and_keeps_text_as_text(tmp_path):
    name = '=1+1,"x".json'
    (tmp_path / name).write_bytes((ROOT / "presets/mixtral.json").read_bytes())
    files = ["--json", "out.json", "--csv", "out.csv"]
    process = moekit("bench", f"--model={name}", *SMALL, *QUICK, "--tokens", "1,2", *files, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    with (tmp_path / "out.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [float(line["time_us"]) for line in lines] == pytest.approx([row["time_us"] for row in rows])
    assert [lines[1][key] for key in ("model", "tokens", "hidden", "share")] == [f"'{name}", "2", "512", ""]
    assert rows[0]["stages"][-1]["name"] in lines[0]["stages"]


@pytest.mark.parametrize(
    ("routing", "fewest", "most"),
    [(["--routing", "balanced"], 8, 8), (["--routing", "uniform"], 4.5, 6.5), (["--zipf", "4"], 2, 3.5)],
)
def test_a_routing_decides_the_experts_touched(routing, fewest, most):
    assert fewest <= bench(*SMALL, "--tokens", "4", *routing)["results"][0]["experts_touched"] <= most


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
        ([*SMALL, "--format", "bf16,fp7"], "unknown weight format 'fp7'"),
        ([*SMALL, "--input-format", "fp8_block"], "fp8_block does not go with bf16"),
        ([*SMALL, "--format", "fp8", "--group-size", "64"], "--group-size is for int8 and int4"),
        ([*SMALL, "--format", "int4", "--group-size", "48"], "a multiple of 32"),
        ([*SMALL, "--format", "int8", "--zero-points"], "--zero-points is for int4"),
        ([*SMALL, "--format", "fp8", "--layout", "transposed"], "is for plain weights"),
        ([*SMALL, "--io-type", "fp16"], "io_type must be bf16"),
        ([*SMALL, "--search", "everything"], "got 'everything'"),
        ([*SMALL, "--search", "parallel"], "needs the number of ranks"),
        ([*SMALL, "--routing", "skewed"], "got 'skewed'"),
        ([*SMALL, "--routing", "balanced", "--hot", "0.5"], "--hot does not go with balanced"),
        ([*SMALL, "--zipf", "-1"], "--zipf must be from 0"),
        ([*SMALL, "--routing", "trace"], "needs --trace"),
        ([*SMALL, "--timeout", "0.01"], "--timeout must be longer"),
        ([*SMALL, "--ceilings", "absent.json"], "absent.json"),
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
    assert ["cpu.baseline", *FORMATS] in [line.split() for line in info.stdout.splitlines()]
    assert moekit("bench", "--help").returncode == 0
    assert moekit().returncode == moekit("bnech").returncode == 2
