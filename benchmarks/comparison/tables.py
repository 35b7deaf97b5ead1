"""The tables and the sentences that are made from cells."""

import re
from collections.abc import Iterable
from statistics import geometric_mean

from comparison.cells import Cell, by_shape

# The first step: speed against the best peer, as a geometric mean and in the worst cell.
FIRST_STEP_MEAN = 0.9
FIRST_STEP_WORST = 0.7

Table = list[list[str]]


def cell_table(cells: list[Cell]) -> Table:
    table = [["Shape", "Tokens", "Kernel", "Time (us)", "Share", "Best peer", "Its share", "Speed"]]
    for cell in cells:
        row, peer = cell.chosen, cell.best_peer
        ours = [row["kernel"], f"{row['time_us']:.1f}"] if row else ["no result", "-"]
        theirs = [peer.name, f"{peer.share:.2f}"] if peer else ["-", "-"]
        table.append(
            [cell.shape, str(cell.tokens), *ours, _ratio(cell.share), *theirs, _ratio(cell.speed, "x")]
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


def engine_table(cells: list[Cell]) -> Table:
    """Every engine's time. A recorded one is in brackets."""
    rows = [row for cell in cells for row in cell.peer_rows if row["status"] != "skipped"]
    recorded = [peer.name for cell in cells for peer in cell.peers]
    names = list(dict.fromkeys([row["engine"] for row in rows] + recorded))
    table = [["Shape", "Tokens", "moekit", *names, "Speed"]]
    for cell in cells:
        times = {row["engine"]: "failed" for row in cell.peer_rows if row["status"] == "failed"}
        for peer in cell.peers:
            times.setdefault(peer.name, f"({_time(peer.time_us)})" if peer.recorded else _time(peer.time_us))
        ours = _time(row["time_us"]) if (row := cell.chosen) else "no result"
        theirs = [times.get(name, "-") for name in names]
        table.append([cell.shape, f"{cell.tokens:,}", ours, *theirs, _ratio(cell.speed, "x")])
    return table


def peer_notes(cells: list[Cell]) -> list[str]:
    """Which peers ran, and why others did not."""
    notes = []
    for row in (row for cell in cells for row in cell.peer_rows):
        if row["status"] != "ok":
            notes.append(f"{row['engine']} {row['status']}: {row.get('reason')}")
        elif "version" in row:
            eager = ", with no CUDA graph" if row.get("launch") == "eager" else ""
            notes.append(f"{row['engine']} ran beside moekit: {row['version']}{eager}")
    if any(peer.recorded for cell in cells for peer in cell.peers):
        notes.append("Times in brackets are recorded ones, from another H100 and another draw of the routing")
    return list(dict.fromkeys(notes))


def mean_table(cells: list[Cell]) -> Table:
    timed = [cell for cell in cells if cell.chosen]
    groups = {str(tokens): _at(timed, tokens) for tokens in _token_counts(timed)}
    table = [["Tokens", "Cells", "Mean share", "Peers' share", "Speed"]]
    for name, group in {**groups, "all": timed}.items():
        if group:
            speed = _ratio(_mean(cell.speed for cell in group), "x")
            table.append([name, str(len(group)), _our_share(group), _peers_share(group), speed])
    return table


def matrix_table(cells: list[Cell]) -> Table:
    """A row for each shape. A cell has moekit's time, and its speed in brackets."""

    def entry(cell: Cell) -> str:
        if (row := cell.chosen) is None:
            return "no result"
        return _time(row["time_us"]) + (f" ({cell.speed:.2f}x)" if cell.speed else "")

    columns = [_at(cells, tokens) for tokens in _token_counts(cells)]
    return [
        ["Tokens", *(f"{column[0].tokens:,}" for column in columns)],
        *([group[0].shape, *map(entry, group)] for group in by_shape(cells)),
        ["Mean share of the floor", *map(_our_share, columns)],
        [f"Share of {rival(cells)}", *map(_peers_share, columns)],
    ]


def rival(cells: list[Cell]) -> str:
    names = {peer.name for cell in cells for peer in cell.peers}
    return "the baseline" if names == {"baseline"} else "the best peer"


def summary(cells: list[Cell]) -> str:
    speeds = [(speed, cell) for cell in cells if (speed := cell.speed)]
    if not speeds:
        return "No peer has a time for these cells."
    worst, cell = min(speeds, key=lambda pair: pair[0])
    return (
        f"{geometric_mean(speed for speed, _ in speeds):.2f}x {rival(cells)} in geometric mean over "
        f"{len(speeds)} cells, and {worst:.2f}x at worst ({cell.shape} at {cell.tokens:,} tokens)."
    )


def verdict(grid: list[Cell], differences: set[str]) -> str:
    speeds = [(speed, cell) for cell in grid if (speed := cell.speed)]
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
    head, *body = ([escaped(text) for text in line] for line in table)
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *body))


def escaped(text: str) -> str:
    """Keeps text from a results file from becoming markup."""
    return re.sub(r"([\\`*|<\[])", r"\\\1", " ".join(text.split()))


def _token_counts(cells: list[Cell]) -> list[int]:
    return sorted({cell.tokens for cell in cells})


def _at(cells: list[Cell], tokens: int) -> list[Cell]:
    return [cell for cell in cells if cell.tokens == tokens]


def _our_share(cells: list[Cell]) -> str:
    return _ratio(_mean(cell.share for cell in cells))


def _peers_share(cells: list[Cell]) -> str:
    return _ratio(_mean(peer.share for cell in cells if cell.chosen and (peer := cell.best_peer)))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def _ratio(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{unit}"


def _time(time_us: float) -> str:
    return f"{time_us:.1f}" if time_us < 99.95 else f"{time_us:,.0f}"
