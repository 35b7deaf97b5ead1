import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SIZES = ("experts", "top_k", "hidden", "inter")


def grid(*arguments):
    command = [sys.executable, ROOT / "benchmarks/grid.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def save_results(folder, speed_of, device="NVIDIA H100 80GB HBM3"):
    """Writes a file for each cell. `speed_of(cell)` maps each tactic to its speed against the peer."""
    with (ROOT / "benchmarks/data/h100_peers.csv").open() as file:
        cells = [cell for cell in csv.DictReader(file) if cell["format"] == "bf16"]
    for cell in cells:
        shape, tokens = {size: int(cell[size]) for size in SIZES}, int(cell["tokens"])
        weights = 3 * shape["hidden"] * shape["inter"]
        rows = [
            {
                "tokens": tokens,
                "tactic": tactic,
                "kernel": "sm90.any",
                "status": "ok" if speed else "failed",
                "format": "bf16",
                "activation": "swiglu",
                "time_us": float(cell["best_peer_us"]) / speed if speed else None,
                "flops": 2 * tokens * shape["top_k"] * weights,
                "bytes": 2 * float(cell["experts_touched"]) * weights + 4 * tokens * shape["hidden"],
            }
            for tactic, speed in speed_of((cell["shape"], tokens)).items()
        ]
        report = {
            "format_version": 1,
            "environment": {"device_name": device},
            "shape": {**shape, "layout": "default", "bias": False, "ep": 1},
            "method": {"hot": 0},
            "results": rows,
        }
        (folder / f"{cell['shape']}-{tokens}.json").write_text(json.dumps(report))


def test_the_peers_own_times_give_their_recorded_shares(tmp_path):
    save_results(tmp_path, lambda _: {"auto": 1})
    process = grid("--load", tmp_path, "--markdown")
    assert process.returncode == 0
    assert "| qwen3_30b | 1 | sm90.any | 37.0 | 0.64 | vllm | 0.64 | 1.00x |" in process.stdout
    assert "| 16384 | 6 | 0.56 | 0.56 | 1.00x |" in process.stdout
    assert "The first step holds" in process.stdout


@pytest.mark.parametrize(
    ("speed_of", "verdict", "code"),
    [
        (lambda _: {"auto": 0.85}, "does not hold", 0),
        (lambda cell: {"auto": 0.6 if cell == ("mixtral", 8) else 2}, "does not hold", 0),
        (lambda _: {"auto": 0.5, "sm90": 2}, "does not hold with the automatic choice", 0),
        (lambda _: {"sm80": 0.5, "sm90": 2}, "holds with the fastest tactic", 0),
        (lambda cell: {"auto": 0 if cell == ("mixtral", 8) else 2}, "not judged: 35 of the 36", 1),
    ],
)
def test_the_verdict(tmp_path, speed_of, verdict, code):
    save_results(tmp_path, speed_of)
    process = grid("--load", tmp_path)
    assert verdict in process.stdout
    assert process.returncode == code


def test_another_card_is_not_judged(tmp_path):
    save_results(tmp_path, lambda _: {"auto": 2}, device="NVIDIA H200")
    assert "not judged: the device is NVIDIA H200" in grid("--load", tmp_path).stdout


def test_a_saved_run_reads_back_the_same(tmp_path):
    cell = ["--shapes", "qwen3_30b", "--tokens", "64"]
    run = grid(*cell, "--save", tmp_path, "--", "--device", "cpu", "--time-ms", "1", "--hot", "1")
    assert run.returncode == 0, run.stderr
    assert " cpu." in run.stdout
    assert grid(*cell, "--load", tmp_path).stdout == run.stdout

    refused = grid(*cell, "--save", tmp_path, "--tactic", "unknown")
    assert (refused.returncode, refused.stdout) == (2, "")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": 99}', "[" * 100_000], ids=range(5))
def test_a_file_of_another_kind_is_refused_by_name(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    process = grid("--load", tmp_path)
    assert process.returncode == 2
    assert "other.json is not from" in process.stderr


def test_a_time_that_cannot_be_is_refused(tmp_path):
    save_results(tmp_path, lambda _: {"auto": -1})
    process = grid("--load", tmp_path)
    assert process.returncode == 2
    assert "has a time of -" in process.stderr


def test_a_page_gets_every_cell_and_a_baseline_takes_the_place_of_the_peers(tmp_path):
    before, after, page = tmp_path / "before", tmp_path / "after", tmp_path / "page.md"
    for folder, speed in ((before, 2), (after, 1.6)):
        folder.mkdir()
        save_results(folder, lambda _, speed=speed: {"auto": speed})
    assert grid("--load", before, "--docs", page).returncode == 0
    text = page.read_text()
    assert text.count("×) |") == 36
    assert "| qwen3_30b | 18.5 (2.00×) |" in text
    assert "0.80x the baseline in geometric mean over 36" in grid("--load", after, "--against", before).stdout

    page.write_text(broken := text.replace("<!-- end", "<!--"))
    refused = grid("--load", after, "--docs", page)
    assert (refused.returncode, page.read_text()) == (2, broken)
    assert "<!-- end grid-bf16 --> once" in refused.stderr


def test_a_peer_that_ran_replaces_its_recorded_time_alone(tmp_path):
    save_results(tmp_path, lambda _: {"auto": 1})
    path = tmp_path / "qwen3_30b-1.json"
    report = json.loads(path.read_text())
    report["peers"] = [report["results"][0] | {"engine": "vllm", "time_us": 74.0}]
    path.write_text(json.dumps(report))
    printed = grid("--load", path, "--shapes", "qwen3_30b", "--tokens", "1", "--markdown").stdout
    assert "| Shape | Tokens | moekit | vllm | trtllm | transformers | Speed |" in printed
    assert "| qwen3_30b | 1 | 37.0 | 74.0 | (51.3) | (107) | 1.39x |" in printed
