import csv
import json
import os
import re
import subprocess
import sys

import pytest

from bench_support import FORMATS, ROOT
from run_support import PROGRAM, moekit

FIXTURES = ROOT / "tests/data/tuning"
SMALL = ["--experts", "8", "--top-k", "2", "--hidden", "256", "--inter", "128"]
QUICK = ["--device", "cpu", "--threads", "1", "--time-ms", "1"]


def output_of(*arguments, tables="", code=0):
    process = moekit(*arguments, timeout=300, env={**os.environ, "MOEKIT_TABLES": str(tables)})
    assert process.returncode == code, process.stdout + process.stderr
    return process.stdout + process.stderr


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def with_kernel(row, kernel, **changes):
    return {**row, "kernel1": kernel, "kernel2": kernel, **changes}


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "table.csv"
    output_of("tune", *SMALL, *QUICK, "--tokens", "1", "--output", path)
    return read(path)[0]


def test_a_row_has_the_figures_of_the_layer_and_of_its_stages(row):
    assert (row["format_version"], row["format"], row["activation"]) == ("1", "bf16", "swiglu")
    assert row["kernel1"] == row["kernel2"]
    first, second = float(row["time1_us"]), float(row["time2_us"])
    assert min(first, second) > 0
    assert first + second == pytest.approx(float(row["time_us"]))
    assert (row["error1"], row["error2"]) == ("", row["error"])
    assert float(row["error"]) < 1e-2
    assert float(row["tflops"]) * float(row["time_us"]) * 1e6 == pytest.approx(393_216, rel=1e-2)
    assert float(row["gb_per_s"]) * float(row["time_us"]) * 1e3 == pytest.approx(394_240, rel=1e-2)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_plan_reads_the_row_of_each_format(weight_format, device, table):
    layer = [*SMALL, "--format", weight_format, "--device", device, "--tokens", "3"]
    assert "cost_model" in output_of("explain", *layer)
    output_of("tune", *layer, "--time-ms", "1", "--output", table)
    (tuned,) = read(table)
    assert tuned["tokens"] == "4"
    assert re.search(rf"{tuned['kernel1']} .*tuned .*table.csv:2", output_of("explain", *layer, tables=table))


def test_python_runs_the_row_and_says_so(row, table):
    write(table, [with_kernel(row, "cpu.strided"), with_kernel(row, "cpu.strided", format="mxfp4")])
    script = """
import torch, moekit
x, gate_up, down = (torch.randn(shape).bfloat16() for shape in [(2, 256), (8, 256, 256), (8, 256, 128)])
ids, weights = moekit.route(torch.randn(2, 8), 2)
for experts in [(gate_up, down), (moekit.quantize(gate_up, "mxfp4"), moekit.quantize(down, "mxfp4"))]:
    for tokens in [1, 2]:
        call = (x[:tokens], *experts, ids[:tokens], weights[:tokens])
        moekit.fused_experts(*call)
        explanation = moekit.explain(*call)
        print("strided" in moekit.last_kernel(), explanation.origin, "table.csv" in explanation.reason)
"""
    environment = {**os.environ, "MOEKIT_TABLES": str(table)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.splitlines() == ["True tuned True", "False cost_model False"] * 2


def test_every_bucket_is_tuned_and_every_tactic_is_recorded(device, table, tmp_path):
    side = tmp_path / "candidates.csv"
    tiny = ["--experts", "4", "--top-k", "1", "--hidden", "64", "--inter", "32", "--device", device]
    printed = output_of("tune", *tiny, "--time-ms", "1", "--output", table, "--candidates", side)
    assert [int(row["tokens"]) for row in read(table)] == [2**power for power in range(16)]
    losses = []
    for row in read(table):
        attempts = [attempt for attempt in read(side) if attempt["tokens"] == row["tokens"]]
        (fastest,) = (attempt for attempt in attempts if attempt["outcome"] == "fastest")
        (choice,) = (attempt for attempt in attempts if attempt["cost_model"] == "1")
        assert fastest["kernel"] == row["kernel1"]
        assert all(attempt["time_us"] or attempt["reason"] for attempt in attempts)
        losses.append(float(choice["time_us"]) / float(fastest["time_us"]))
    worst = float(re.search(r"over 16 buckets, and ([\d.]+)% at worst", printed)[1])
    assert 1 + worst / 100 == pytest.approx(max(losses), rel=5e-3)


def test_a_shard_is_keyed_by_its_whole(table):
    output_of("tune", *SMALL, *QUICK, "--ep", "4", "--tp", "2", "--tokens", "8", "--output", table)
    assert [(row["experts"], row["total_experts"], row["inter"]) for row in read(table)] == [("2", "8", "64")]
    explain = ["explain", *SMALL, "--device", "cpu", "--tp", "2", "--tokens", "8"]
    assert " tuned " in output_of(*explain, "--ep", "4", tables=table)
    explain[explain.index("--experts") + 1] = "2"
    assert " cost_model " in output_of(*explain, tables=table)


def test_each_kind_of_layer_in_a_config_is_tuned_and_its_table_is_found(tmp_path):
    config = json.loads((ROOT / "tests/data/configs/step-3.5-flash.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer = ["--model", tmp_path, *SMALL, "--tokens", "1"]
    output_of("tune", *layer, *QUICK, "--output", tmp_path / "moekit_tuning.csv")
    assert [row["activation"] for row in read(tmp_path / "moekit_tuning.csv")] == [
        "swiglu",
        "step_swiglu:limit=7",
    ]
    assert "moekit_tuning.csv:2" in output_of("explain", *layer, "--device", "cpu")
    assert re.search('"origin" ?: "tuned"', output_of("bench", *layer, *QUICK, "--json", "-"))


def test_aiters_shapes_are_tuned_or_get_a_reason(table):
    printed = output_of("tune", "--input", FIXTURES / "aiter_untuned.csv", *QUICK, "--output", table)
    columns = ["tokens", "format", "input_format", "activation", "weight_on_input"]
    assert [[row[column] for column in columns] for row in read(table)] == [
        ["1", "mxfp8", "mxfp8", "swiglu", "0"],
        ["4", "mxfp8", "mxfp8", "swiglu", "0"],
        ["1", "mxfp4", "plain", "clamped_swiglu:alpha=1.702,beta=1,limit=7", "0"],
        ["1", "fp16", "plain", "gelu", "1"],
    ]
    assert ":6: cannot be tuned: unknown input format 'int8 per_Token'" in printed
    assert ":7: cannot be tuned: unknown weight format 'float8_e4m3fnuz per_Token'" in printed
    assert ":8: cannot be tuned: top-k, 4, is more than the 2 experts" in printed


def test_a_layer_too_large_for_the_device_costs_its_own_rows(table, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("experts,top_k,hidden,inter,tokens\n4096,2,65536,65536,1\n8,2,256,128,2\n")
    printed = output_of("tune", "--input", shapes, *QUICK, "--format", "int4", "--output", table)
    assert "shapes.csv:2: cannot be tuned: it needs" in printed
    assert [(row["format"], row["tokens"]) for row in read(table)] == [("int4", "2")]


def test_a_killed_tuner_keeps_its_rows_and_resumes(table):
    command = ["tune", *SMALL, *QUICK[:-1], "100", "--tokens", "1,2,4,8,16,32", "--output", table]
    with subprocess.Popen([PROGRAM, *command], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.split()[:1] == ["2"])
        process.kill()
    kept = read(table)
    assert 2 <= len(kept) < 6
    assert f"{len(kept)} there already" in output_of(*command)
    assert read(table)[: len(kept)] == kept
    assert len(read(table)) == 6


def test_tuners_share_a_table(table):
    command = [
        PROGRAM,
        "tune",
        *SMALL,
        *QUICK,
        "--tokens",
        "1,2,4,8,16,32",
        "--output",
        table,
        "--activation",
    ]
    activations = ["swiglu", "swiglu", "relu2", "geglu"]
    tuners = [subprocess.Popen([*command, name], stdout=subprocess.DEVNULL) for name in activations]
    assert [tuner.wait() for tuner in tuners] == [0] * 4
    assert "rows: 18, duplicates: 0, stale: 0" in output_of("tables", "check", table)


def test_tuning_keeps_foreign_and_stale_rows_and_notes(row, table):
    old = [with_kernel(row, "cpu.gone", note="mine"), with_kernel(row, "x.y", device="Other", note="=1+1")]
    command = ["tune", *SMALL, *QUICK, "--tokens", "1", "--output", write(table, old)]
    assert "1 tuned" in output_of(*command)
    assert read(table)[:2] == [old[0], {**old[1], "note": "'=1+1"}]
    write(table, [{**row, "time_us": "0.01"}])
    assert "0 tuned" in output_of(*command)
    output_of(*command, "--retune")
    assert [float(row["time_us"]) > 0.01 for row in read(table)] == [True]


def test_merge_resolves_what_check_reports(row, table, tmp_path):
    write(table, [{**row, "time_us": "9"}, with_kernel(row, "cpu.gone", time_us="1")])
    other = write(tmp_path / "a,b.csv", [{**row, "time_us": "5"}, with_kernel(row, "x.y", device="Other")])
    report = output_of("tables", "check", table, other, code=1)
    assert f"{table}:2: duplicate: {other}:2 has the same key" in report
    assert f"{table}:3: stale: there is no kernel 'cpu.gone'" in report
    output_of("tables", "merge", table, other, "--keep-stale", "--output", table)
    assert len(read(table)) == 3
    output_of("tables", "merge", table, FIXTURES / "aiter_tuned.csv", "--output", table)
    assert "rows: 4, duplicates: 0, stale: 0" in output_of("tables", "check", table)
    assert [merged["time_us"] for merged in read(table) if merged["device"] == row["device"]] == ["5"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", *SMALL, "--tokens", "0"], "--tokens must be from 1"),
        (["tune", *SMALL, "--tactic", "fastest"], "unknown tactic 'fastest'"),
        (["tune", *SMALL, "--input", FIXTURES / "aiter_untuned.csv"], "--input gives the shapes"),
        (["tune", "--input", FIXTURES / "aiter_untuned.csv", "--format", "fp5"], "unknown weight format"),
        (["tune", "--input", "missing.csv"], "cannot read missing.csv"),
        (["tables", "merge", FIXTURES / "aiter_untuned.csv"], "has shapes but no times"),
    ],
)
def test_bad_input_makes_no_table(arguments, cause, table):
    assert cause in output_of(*arguments, "--output", table, code=2)
    assert not table.exists()


@pytest.mark.parametrize("name", ["aiter_tuned.csv", "aiter_untuned.csv", "README.md"])
def test_an_output_that_is_no_table_of_ours_is_left_alone(name, table):
    table.write_bytes((FIXTURES / name).read_bytes())
    output_of("tune", *SMALL, *QUICK, "--output", table, code=2)
    output_of("tables", "merge", table, "--output", table, code=2)
    assert table.read_bytes() == (FIXTURES / name).read_bytes()
