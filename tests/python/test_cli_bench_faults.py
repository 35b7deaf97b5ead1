import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from bench_support import PLANTED, QUICK, SMALL


def command(*tactics):
    return [PLANTED, "bench", *SMALL, *QUICK, "--tactic", ",".join(tactics)]


def run(tactics, *options):
    """The rows, and how many workers there were."""
    process = subprocess.run(
        [*command(*tactics), *options, "--json", "-"], capture_output=True, text=True, timeout=120
    )
    report = json.loads(process.stdout)
    assert (process.returncode, report["complete"]) == (1, True)
    return report["results"], len(set(re.findall(r"planted in process (\d+)", process.stderr)))


@pytest.mark.parametrize(
    ("tactic", "cause", "workers"),
    [
        ("wrong", "differs from the reference", 1),
        ("scribbles", "not written", 2),
        ("crashes", "Segmentation fault|illegal", 2),
        ("aborts", "signal 6", 2),
        ("hangs", "it hung", 2),
    ],
)
def test_a_bad_tactic_costs_only_its_own_row(device, tactic, cause, workers):
    tactics = ["planted.right", f"planted.{tactic}", "planted"]
    (before, bad, after), started = run(tactics, "--device", device, "--tokens", "4", "--timeout", "3")
    assert (before["status"], after["status"]) == ("ok", "ok")
    assert (bad["status"], bad["tactic"], bad["time_us"], bad["rank"]) == ("failed", tactics[1], None, None)
    assert re.search(cause, bad["reason"])
    assert before["error"] == after["error"]
    assert started == workers


def test_a_run_goes_on_through_every_axis_after_its_faults():
    options = ["--device", "cpu", "--tokens", "1,2", "--format", "bf16,fp16"]
    rows, _ = run(["planted.aborts", "cpu", "planted.crashes"], *options)
    assert [(row["format"], row["tokens"], row["status"]) for row in rows] == [
        (name, tokens, status)
        for name in ("bf16", "fp16")
        for tokens in (1, 2)
        for status in ("failed", "ok", "failed")
    ]


def test_the_worker_dies_with_the_program():
    hanging = [*command("planted.hangs"), "--device", "cpu"]
    with subprocess.Popen(hanging, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        worker = int(process.stderr.readline().split()[-1])
        process.kill()

    def lives():
        try:
            return "zombie" not in Path(f"/proc/{worker}/status").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while lives() and time.monotonic() < deadline:
        time.sleep(0.05)
    if lives():
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker outlived the program")


def test_a_terminal_sees_progress_while_a_row_takes_long():
    screen, terminal = pty.openpty()
    hanging = [*command("planted.hangs"), "--device", "cpu", "--tokens", "1", "--timeout", "2"]
    process = subprocess.run(hanging, stdout=subprocess.PIPE, stderr=terminal, text=True, timeout=120)
    shown = os.read(screen, 1 << 16).decode()
    os.close(terminal)
    os.close(screen)
    assert re.search(r"\[row 1 of 1, \d+ s\] running", shown)
    assert "[row" not in process.stdout


def test_a_tactic_that_promises_no_invariance_is_left_out():
    options = ["--batch-invariant", "--tokens", "1", "--json", "-"]
    report = json.loads(subprocess.check_output([*command("auto", "planted.right"), *options], timeout=120))
    automatic, forced = report["results"]
    assert (report["method"]["batch_invariant"], automatic["status"], forced["status"]) == (
        True,
        "ok",
        "skipped",
    )
    assert "planted.right: it is not batch-invariant" in forced["reason"]
    explained = subprocess.check_output(
        [PLANTED, "explain", *SMALL, "--batch-invariant"], text=True, timeout=120
    )
    assert "planted.right: it is not batch-invariant" in explained
