"""Reads results into cells. A run beside the peers writes a subset of `moekit bench --json`, and `peers`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from comparison.cells import INPUT_FORMATS, SIZES, BadInputError, Cell, Json, share_of_floor

FORMAT_VERSION = 1


@dataclass
class Conditions:
    """What the results were measured under."""

    # The ways in which they differ from the recorded peers'.
    differences: set[str] = field(default_factory=set)
    # Such as "zipf" and "batch-invariant". Each gives the results a section of their own in a page.
    modes: set[str] = field(default_factory=set)


def file_for(cell: Cell, folder: Path) -> Path:
    return folder / f"{cell.shape}.{cell.format}.json"


def load(paths: Iterable[Path], cells: list[Cell]) -> Conditions:
    conditions = Conditions()
    for given in paths:
        for path in sorted(given.glob("*.json")) if given.is_dir() else [given]:
            try:
                _add(json.loads(path.read_bytes()), cells, conditions)
            except KeyError as error:
                raise BadInputError(f"{path} is not from `moekit bench --json`: it lacks {error}") from error
            except (ValueError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
                raise BadInputError(f"{path} is not from `moekit bench --json`: {error}") from error
    return conditions


def set_against(paths: Iterable[Path], cells: list[Cell]) -> None:
    """Puts an earlier run of moekit in the place of the peers."""
    earlier = [Cell(cell.shape, cell.sizes, cell.format, cell.tokens) for cell in cells]
    load(paths, earlier)
    if not any(cell.chosen for cell in earlier):
        raise BadInputError(f"--against has no result for any of these {cells[0].format} cells")
    for cell, before in zip(cells, earlier, strict=True):
        cell.recorded = []
        cell.peer_rows = [{**row, "engine": "baseline"}] if (row := before.chosen) else []


def _add(report: Json, cells: list[Cell], conditions: Conditions) -> None:
    if report["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format version is {report['format_version']!r}, not {FORMAT_VERSION}")
    by_key = {(cell.sizes, cell.format, cell.tokens): cell for cell in cells}

    def cell_of(row: Json) -> Cell | None:
        sizes = {**report["shape"], **row}
        cell = by_key.get((tuple(sizes[size] for size in SIZES), row["format"], row["tokens"]))
        if cell is not None and row["status"] == "ok" and not share_of_floor(row) > 0:
            raise ValueError(f"the row for {row['tokens']} tokens has a time of {row['time_us']}")
        return cell

    for row in report["results"]:
        if (cell := cell_of(row)) is None:
            continue
        cell.rows.append(row)
        differences = _differences(report, row)
        conditions.differences |= differences
        conditions.modes |= _modes(report["method"])
        if differences and "peers" in report:
            cell.recorded = []
    for row in report.get("peers", []):
        if (cell := cell_of(row)) is not None:
            cell.peer_rows.append({**row, "engine": str(row["engine"])})


def _modes(method: Json) -> set[str]:
    modes = {str(method.get("routing", "uniform"))} - {"uniform"}
    return modes | {"batch-invariant"} if method.get("batch_invariant") else modes


def _differences(report: Json, row: Json) -> set[str]:
    shape, method, device = report["shape"], report["method"], report["environment"]["device_name"]
    uniform = method.get("routing", "uniform") == "uniform" and method["hot"] == 0
    inputs = row.get("input_format", "plain")
    settings = {
        f"the input format is {inputs}": inputs != INPUT_FORMATS[row["format"]],
        f"the device is {device}": "H100" not in device,
        f"the activation is {row['activation']}": row["activation"] != "swiglu",
        f"the layout is {shape['layout']}": shape["layout"] != "default",
        "there are biases": shape["bias"],
        "the routing is not uniform over these experts": not uniform or {**shape, **row}["ep"] > 1,
        "the calls were eager": method.get("launch") == "eager",
    }
    return {text for text, differs in settings.items() if differs}
