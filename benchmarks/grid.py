#!/usr/bin/env python3
"""Times the grid of shapes with `moekit bench`, and compares it with the floor and the peers of an H100."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / "benchmarks/data/h100_peers.csv"
SIZES = ("experts", "top_k", "hidden", "inter")
RESULTS_FORMAT_VERSION = 1

# Measured on the peers' card. MXFP4 multiplies in bf16.
BYTES_PER_US = 3.18e6
FLOPS_PER_US = {"bf16": 715e6, "fp8": 1280e6, "mxfp4": 715e6}
PEERS_INPUTS = {"bf16": "plain", "fp8": "fp8_block", "mxfp4": "plain"}

# The first step: speed against the best peer, as a geometric mean and in the worst cell.
FIRST_STEP_MEAN = 0.9
FIRST_STEP_WORST = 0.7

Json = dict[str, Any]
Table = list[list[str]]


class BadInputError(Exception):
    pass


@dataclass
class Cell:
    shape: str
    sizes: tuple[int, ...]
    tokens: int
    peer: str
    peer_share: float
    rows: list[Json] = field(default_factory=list)

    @property
    def chosen(self) -> Json | None:
        """What a user gets, if the plan's own choice was timed. Otherwise the fastest tactic."""
        rows = [row for row in self.rows if row["tactic"] == "auto"] or self.rows
        return min((row for row in rows if row["status"] == "ok"), key=lambda r: r["time_us"], default=None)


def share_of_floor(row: Json) -> float:
    floor_us = max(row["bytes"] / BYTES_PER_US, row["flops"] / FLOPS_PER_US[row["format"]])
    return float(floor_us / row["time_us"])


def read_grid(weight_format: str) -> list[Cell]:
    with PEERS.open(newline="") as file:
        return [
            Cell(
                shape=line["shape"],
                sizes=tuple(int(line[size]) for size in SIZES),
                tokens=int(line["tokens"]),
                peer=line["best_peer"],
                peer_share=float(line["floor_us"]) / float(line["best_peer_us"]),
            )
            for line in csv.DictReader(file)
            if line["format"] == weight_format
        ]


def select(cells: list[Cell], attribute: str, wanted: str | None) -> list[Cell]:
    if wanted is None:
        return cells
    known = dict.fromkeys(str(getattr(cell, attribute)) for cell in cells)
    names = wanted.split(",")
    for name in names:
        if name not in known:
            raise BadInputError(f"the grid has no {attribute} '{name}', only {', '.join(known)}")
    return [cell for cell in cells if str(getattr(cell, attribute)) in names]


def run_shape(cells: Sequence[Cell], arguments: argparse.Namespace, output: Path) -> bool:
    """Times the cells of one shape in one process, which leaves the rows that it finishes in `output`."""
    command = [arguments.program, "bench", "--format", arguments.format, "--tactic", arguments.tactic]
    for size, value in zip(SIZES, cells[0].sizes, strict=True):
        command += [f"--{size.replace('_', '-')}", str(value)]
    command += ["--tokens", ",".join(str(cell.tokens) for cell in cells), "--json", str(output)]
    if not arguments.details:
        command += ["--ceilings", "none", "--no-stages"]
    print(f"\n{cells[0].shape}: ", end="", file=sys.stderr, flush=True)
    try:
        process = subprocess.run(command + arguments.bench, stdout=sys.stderr, timeout=arguments.timeout)
    except subprocess.TimeoutExpired:
        print(f"stopped after {arguments.timeout} s", file=sys.stderr)
        return False
    return process.returncode == 0


def run_grid(cells: list[Cell], arguments: argparse.Namespace, folder: Path) -> tuple[list[Path], bool]:
    """Returns the files of this run, and whether every process ended well."""
    folder.mkdir(parents=True, exist_ok=True)
    files, passed = [], True
    for shape in dict.fromkeys(cell.shape for cell in cells):
        output = folder / f"{shape}.{arguments.format}.json"
        # Each save is a new file, so this tells whether one from an earlier run was left in place.
        before = output.stat().st_mtime_ns if output.exists() else None
        passed &= run_shape([cell for cell in cells if cell.shape == shape], arguments, output)
        if output.exists() and output.stat().st_mtime_ns != before:
            files.append(output)
    return files, passed


def add_results(report: Json, cells: list[Cell], weight_format: str) -> set[str]:
    """Gives each row to its cell, and returns the ways in which the run differs from the peers'."""
    if report["format_version"] != RESULTS_FORMAT_VERSION:
        raise ValueError(f"its format version is {report['format_version']!r}, not {RESULTS_FORMAT_VERSION}")
    shape, method, device = report["shape"], report["method"], report["environment"]["device_name"]
    uniform = method.get("routing", "uniform") == "uniform" and method["hot"] == 0
    by_key = {(cell.sizes, cell.tokens): cell for cell in cells}
    differences = set()
    for row in report["results"]:
        sizes = {**shape, **row}
        cell = by_key.get((tuple(sizes[size] for size in SIZES), row["tokens"]))
        if cell is None or row["format"] != weight_format:
            continue
        if row["status"] == "ok" and not share_of_floor(row) > 0:
            raise ValueError(f"the row for {row['tokens']} tokens has a time of {row['time_us']}")
        cell.rows.append(row)
        inputs = row.get("input_format", "plain")
        settings = {
            f"the input format is {inputs}": inputs != PEERS_INPUTS[weight_format],
            f"the device is {device}": "H100" not in device,
            f"the activation is {row['activation']}": row["activation"] != "swiglu",
            f"the layout is {shape['layout']}": shape["layout"] != "default",
            "there are biases": shape["bias"],
            "the routing is not uniform over these experts": not uniform or sizes["ep"] > 1,
            "the calls were eager": method.get("launch") == "eager",
        }
        differences |= {text for text, differs in settings.items() if differs}
    return differences


def load(paths: Iterable[Path], cells: list[Cell], weight_format: str) -> set[str]:
    differences = set()
    for path in paths:
        if path.is_dir():
            differences |= load(sorted(path.glob("*.json")), cells, weight_format)
            continue
        try:
            differences |= add_results(json.loads(path.read_bytes()), cells, weight_format)
        except KeyError as error:
            raise BadInputError(f"{path} is not from `moekit bench --json`: it lacks {error}") from error
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
            raise BadInputError(f"{path} is not from `moekit bench --json`: {error}") from error
    return differences


def cell_table(cells: list[Cell]) -> Table:
    table = [["Shape", "Tokens", "Kernel", "Time (us)", "Share", "Best peer", "Its share", "Speed"]]
    for cell in cells:
        kernel, time, share, speed = "no result", "-", "-", "-"
        if row := cell.chosen:
            kernel, time = row["kernel"], f"{row['time_us']:.1f}"
            share, speed = f"{share_of_floor(row):.2f}", f"{share_of_floor(row) / cell.peer_share:.2f}x"
        table.append(
            [cell.shape, str(cell.tokens), kernel, time, share, cell.peer, f"{cell.peer_share:.2f}", speed]
        )
    return table


def tactic_table(cells: list[Cell]) -> Table:
    tactics = list(dict.fromkeys(row["tactic"] for cell in cells for row in cell.rows))
    table = [["Shape", "Tokens", *tactics]]
    for cell in cells:
        times = {
            row["tactic"]: f"{row['time_us']:.1f}" if row["status"] == "ok" else row["status"]
            for row in cell.rows
        }
        table.append([cell.shape, str(cell.tokens), *(times.get(tactic, "-") for tactic in tactics)])
    return table


def mean_table(cells: list[Cell]) -> Table:
    timed = [(cell, share_of_floor(row)) for cell in cells if (row := cell.chosen)]
    groups = {
        str(tokens): [(cell, share) for cell, share in timed if cell.tokens == tokens]
        for tokens in sorted({cell.tokens for cell, _ in timed})
    }
    table = [["Tokens", "Cells", "Mean share", "Peers' share", "Speed"]]
    for name, group in {**groups, "all": timed}.items():
        if group:
            ours = geometric_mean(share for _, share in group)
            theirs = geometric_mean(cell.peer_share for cell, _ in group)
            table.append([name, str(len(group)), f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}x"])
    return table


def verdict(grid: list[Cell], differences: set[str]) -> str:
    speeds = [(share_of_floor(row) / cell.peer_share, cell) for cell in grid if (row := cell.chosen)]
    obstacles = sorted(differences)
    if len(speeds) < len(grid):
        obstacles.append(f"{len(speeds)} of the {len(grid)} cells have a result")
    if obstacles:
        return f"The first step is not judged: {'; '.join(obstacles)}."
    mean = geometric_mean(speed for speed, _ in speeds)
    worst, cell = min(speeds, key=lambda pair: pair[0])
    holds = mean >= FIRST_STEP_MEAN and worst >= FIRST_STEP_WORST
    automatic = all(row["tactic"] == "auto" for other in grid if (row := other.chosen))
    return (
        f"The first step {'holds' if holds else 'does not hold'} with "
        f"{'the automatic choice of tactic' if automatic else 'the fastest tactic timed in each cell'}: "
        f"{mean:.3f}x the best peer in geometric mean (needs {FIRST_STEP_MEAN}), and at worst {worst:.3f}x, "
        f"for {cell.shape} at {cell.tokens} tokens (needs {FIRST_STEP_WORST})."
    )


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in table)


def as_markdown(table: Table) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="bf16", choices=FLOPS_PER_US)
    parser.add_argument("--shapes", help="names, separated by commas (default: all)")
    parser.add_argument("--tokens", help="counts, separated by commas (default: all)")
    parser.add_argument("--tactic", default="auto", help="as for `moekit bench`, such as auto,all")
    parser.add_argument("--program", default=str(ROOT / "build/moekit"))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each shape (default: 300)")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    parser.add_argument("--details", action="store_true", help="also measure the stages and the ceilings")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, metavar="DIR", help="keep each shape's JSON here")
    files.add_argument("--load", type=Path, nargs="+", metavar="PATH", help="read saved JSON; run nothing")
    parser.add_argument("bench", nargs="*", help="after --, more options for `moekit bench`")
    return parser.parse_args()


def report(arguments: argparse.Namespace) -> int:
    grid = read_grid(arguments.format)
    cells = select(select(grid, "shape", arguments.shapes), "tokens", arguments.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        files, passed = arguments.load, True
        if not files:
            files, passed = run_grid(cells, arguments, arguments.save or Path(scratch))
        differences = load(files, cells, arguments.format)
    rows = [row for cell in cells for row in cell.rows]
    if not rows:
        raise BadInputError(f"there is no result for any {arguments.format} cell")

    tables = [cell_table(cells), mean_table(cells)]
    if len({row["tactic"] for row in rows}) > 1:
        tables.insert(0, tactic_table(cells))
    render = as_markdown if arguments.markdown else as_text
    print(*map(render, tables), verdict(grid, differences), sep="\n\n")
    return 0 if passed and all(row["status"] != "failed" for row in rows) else 1


def main() -> int:
    try:
        return report(parse_arguments())
    except (BadInputError, OSError) as error:
        print(f"grid.py: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
