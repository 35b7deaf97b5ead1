import copy
import json

import pytest

from bench_support import SMALL, bench
from run_support import moekit


@pytest.fixture(scope="module")
def measured():
    return bench(*SMALL, "--tokens", "1,8", "--device", "cpu")


@pytest.fixture
def old(measured):
    report = copy.deepcopy(measured)
    for row in report["results"]:
        row.update(time_us=100, spread=0.01, replays=50)
    return report


@pytest.fixture
def new(old):
    return copy.deepcopy(old)


@pytest.fixture
def compare(tmp_path, old, new):
    def run(*options):
        for name, report in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(json.dumps(report))
        return moekit("compare", "old.json", "new.json", *options, cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("change", "options", "verdict", "code"),
    [
        ({}, [], "same", 0),
        ({"time_us": 104}, [], "same", 0),
        ({"time_us": 110}, [], "SLOWER", 1),
        ({"time_us": 110}, ["--threshold", "12"], "same", 0),
        ({"time_us": 110, "spread": 0.3}, [], "noisy", 0),
        ({"time_us": 130, "spread": 0.3}, [], "SLOWER", 1),
        ({"time_us": 110, "spread": None, "replays": 1}, [], "SLOWER", 1),
        ({"time_us": 80, "kernel": "cpu.other"}, [], "became cpu.other", 0),
        ({"time_us": None, "status": "failed", "reason": "wrong"}, [], "BROKEN (failed: wrong)", 1),
        ({"time_us": None, "status": "skipped", "reason": "odd"}, [], "BROKEN", 1),
        ({"time_us": 200, "format": "fp16"}, [], "dropped", 0),
    ],
)
def test_the_verdict(compare, new, change, options, verdict, code):
    new["results"][1].update(change)
    process = compare(*options)
    assert process.returncode == code
    assert verdict in process.stdout.splitlines()[2]


def test_rows_are_matched_by_what_they_timed_not_by_their_order(compare, old, new):
    old["results"][1]["time_us"] = new["results"][1]["time_us"] = 800
    new["results"].reverse()
    process = compare()
    assert (process.returncode, process.stderr) == (0, "")


def test_repeated_rows_are_pooled(compare, new):
    new["results"] = [{**new["results"][0], "time_us": time} for time in (101, 150, 102, 100, 103)]
    assert "+2.0%" in compare().stdout


def test_a_run_that_was_cut_short_does_not_pass(compare, new):
    new["results"].pop()
    assert "1 of the 2 rows are not in the new run" in compare().stderr
    new["complete"] = False
    assert compare().returncode == 1


def test_another_device_or_method_is_a_warning(compare, new):
    new["environment"]["device_name"] = "Abacus\x1b[2J"
    new["method"]["routing"] = "zipf"
    process = compare()
    assert process.returncode == 0
    assert "the devices differ: device_name was" in process.stderr
    assert "routing was uniform, and is zipf" in process.stderr
    assert "\x1b" not in process.stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda report: report["shape"].update(hidden=64), "no timed row of the old run"),
        (lambda report: report.update(format_version=2), "new.json: has format version 2"),
        (lambda report: report.clear(), "new.json: is not from"),
        (lambda report: report.update(results={}), "'results' must be a list"),
        (lambda report: report["results"][1].update(time_us=0), "'results[1].time_us' must be"),
        (lambda report: report["results"][1].update(time_us=float("nan")), "'results[1].time_us' must be"),
        (lambda report: report["results"][1].update(time_us=None), "'results[1].time_us' is missing"),
        (lambda report: report["results"][0].update(spread="1%"), "'results[0].spread' must be"),
    ],
)
def test_bad_input(compare, new, damage, cause):
    damage(new)
    process = compare()
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr
