"""Puts tables and plots into a Markdown page, each between two comments that name it."""

import re
from pathlib import Path

from comparison import files, tables
from comparison.cells import BadInputError, Cell
from comparison.plot import speed_plot
from comparison.results import Conditions


def write_section(page: Path, cells: list[Cell], grid: list[Cell], conditions: Conditions) -> str:
    """Replaces the section for this kind of run, or appends it. Returns its name."""
    beside_peers = any("version" in row for cell in cells for row in cell.peer_rows)
    words = ["peers" if beside_peers else "grid", cells[0].format, *sorted(conditions.modes)]
    if {cell.sizes for cell in cells} - {cell.sizes for cell in grid}:
        words.append("presets")
    name = "-".join(words)
    if not name.replace("-", "").isalnum():
        raise BadInputError(f"the results have an unknown routing: {name!r}")

    parts = [tables.summary(cells)]
    if beside_peers:
        notes = "\n".join(f"- {tables.escaped(note)}" for note in tables.peer_notes(cells))
        parts += [tables.as_markdown(tables.engine_table(cells)), notes]
    else:
        parts.append(tables.as_markdown(tables.matrix_table(cells)))
    if conditions.differences and any(cell.recorded for cell in cells):
        unlike = tables.escaped("; ".join(sorted(conditions.differences)))
        parts.append(f"Unlike for the recorded peers, {unlike}.")
    plot = page.parent / "plots" / f"{name}.svg"
    if has_plot := any(cell.speed for cell in cells):
        parts.insert(1, f"![Speed over {tables.rival(cells)}, by shape and tokens](plots/{plot.name})")

    text = _with_section(page, name, re.sub(r"(?<=\d\.\d\d)x", "×", "\n\n".join(parts)))
    if has_plot:
        plot.parent.mkdir(exist_ok=True)
        files.replace(plot, speed_plot(cells, name))
    files.replace(page, text)
    return name


def _with_section(page: Path, name: str, body: str) -> str:
    try:
        text = page.read_bytes().decode() if page.exists() else ""
    except UnicodeDecodeError as error:
        raise BadInputError(f"{page} is not UTF-8: {error}") from error
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    section = f"{begin}\n{body}\n{end}"
    if begin not in text and end not in text:
        return f"{text}\n{section}\n"
    if text.count(begin) != 1 or text.count(end) != 1 or text.index(end) < text.index(begin):
        raise BadInputError(f"{page} must have {begin} once, and then {end} once")
    return text.partition(begin)[0] + section + text.partition(end)[2]
