"""Times moekit alone, with `moekit bench`."""

import argparse
import subprocess
import sys
from pathlib import Path

from comparison.cells import SIZES, Cell, by_shape
from comparison.results import file_for


def run(cells: list[Cell], arguments: argparse.Namespace, folder: Path) -> tuple[list[Path], bool]:
    """Returns the files of this run, and whether every process ended well."""
    files, passed = [], True
    for group in by_shape(cells):
        output = file_for(group[0], folder)
        # Each save is a new file, so this tells whether one from an earlier run was left in place.
        before = output.stat().st_mtime_ns if output.exists() else None
        passed &= _run_shape(group, arguments, output)
        if output.exists() and output.stat().st_mtime_ns != before:
            files.append(output)
    return files, passed


def _run_shape(cells: list[Cell], arguments: argparse.Namespace, output: Path) -> bool:
    """Times the cells of one shape in one process, which leaves the rows that it finishes in `output`."""
    command = [arguments.program, "bench", "--format", cells[0].format, "--tactic", arguments.tactic]
    for size, value in zip(SIZES, cells[0].sizes, strict=True):
        command += [f"--{size.replace('_', '-')}", str(value)]
    command += ["--tokens", ",".join(str(cell.tokens) for cell in cells), "--json", str(output)]
    if not arguments.details:
        command += ["--ceilings", "none", "--no-stages"]
    if arguments.batch_invariant:
        command.append("--batch-invariant")
    shared = {"--zipf": arguments.zipf, "--time-ms": arguments.time_ms, "--device": arguments.device}
    command += [f"{flag}={value}" for flag, value in shared.items() if value is not None]
    print(f"\n{cells[0].shape}: ", end="", file=sys.stderr, flush=True)
    try:
        process = subprocess.run(command + arguments.bench, stdout=sys.stderr, timeout=arguments.timeout)
    except subprocess.TimeoutExpired:
        print(f"stopped after {arguments.timeout} s", file=sys.stderr)
        return False
    return process.returncode == 0
