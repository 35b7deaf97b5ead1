"""A cell is one shape, format and token count, with all that is known of each engine's time on it."""

import csv
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RECORDED_TIMES = ROOT / "benchmarks/data/h100_peers.csv"
SIZES = ("experts", "top_k", "hidden", "inter")
MOST_ZIPF = 4
# Each recorded peer, and the engine that takes its place when it runs.
RECORDED_PEERS = {
    "vllm": "vllm",
    "deepgemm": "deepgemm",
    "trtllm": "flashinfer",
    "marlin": None,
    "transformers": "transformers",
}

# Measured on the peers' card. MXFP4 multiplies in bf16.
BYTES_PER_US = 3.18e6
FLOPS_PER_US = {"bf16": 715e6, "fp8": 1280e6, "mxfp4": 715e6}
INPUT_FORMATS = {"bf16": "plain", "fp8": "fp8_block", "mxfp4": "plain"}

Json = dict[str, Any]


class BadInputError(Exception):
    pass


@dataclass
class Peer:
    name: str
    time_us: float
    share: float
    recorded: bool = False


@dataclass
class Cell:
    shape: str
    sizes: tuple[int, ...]
    format: str
    tokens: int
    recorded: list[Peer] = field(default_factory=list)
    # moekit's rows, and those of the engines that it is set against.
    rows: list[Json] = field(default_factory=list)
    peer_rows: list[Json] = field(default_factory=list)

    @property
    def chosen(self) -> Json | None:
        """What a user gets, if the plan's own choice was timed. Otherwise the fastest tactic."""
        rows = [row for row in self.rows if row["tactic"] == "auto"] or self.rows
        return min((row for row in rows if row["status"] == "ok"), key=lambda r: r["time_us"], default=None)

    @property
    def share(self) -> float | None:
        return share_of_floor(row) if (row := self.chosen) else None

    @property
    def peers(self) -> list[Peer]:
        """Those that ran, then the recorded times of those that did not."""
        ran = [
            Peer(row["engine"], row["time_us"], share_of_floor(row))
            for row in self.peer_rows
            if row["status"] == "ok"
        ]
        names = {peer.name for peer in ran}
        return ran + [peer for peer in self.recorded if RECORDED_PEERS[peer.name] not in names]

    @property
    def best_peer(self) -> Peer | None:
        return max(self.peers, key=lambda peer: peer.share, default=None)

    @property
    def speed(self) -> float | None:
        """Shares are compared, since two draws of the routing touch different numbers of experts."""
        share, peer = self.share, self.best_peer
        return share / peer.share if share and peer else None


def share_of_floor(row: Json) -> float:
    floor_us = max(row["bytes"] / BYTES_PER_US, row["flops"] / FLOPS_PER_US[row["format"]])
    return float(floor_us / row["time_us"])


def read_grid(weight_format: str) -> list[Cell]:
    with RECORDED_TIMES.open(newline="") as file:
        lines = [line for line in csv.DictReader(file) if line["format"] == weight_format]
    cells = []
    for line in lines:
        times = {name: float(line[f"{name}_us"]) for name in RECORDED_PEERS if line[f"{name}_us"]}
        peers = [Peer(name, time, float(line["floor_us"]) / time, True) for name, time in times.items()]
        sizes = tuple(int(line[size]) for size in SIZES)
        cells.append(Cell(line["shape"], sizes, weight_format, int(line["tokens"]), peers))
    return cells


def select(grid: list[Cell], shapes: str | None, tokens: str | None) -> list[Cell]:
    """The grid's own cells where it has them, and otherwise new ones, which have no recorded peers."""
    known = {(cell.sizes, cell.tokens): cell for cell in grid}
    names = [cell.shape for cell in grid] if shapes is None else shapes.split(",")
    counts = [cell.tokens for cell in grid] if tokens is None else map(_token_count, tokens.split(","))
    in_order = sorted(set(counts))
    return [
        known.get((sizes, count)) or Cell(name, sizes, grid[0].format, count)
        for sizes, name in {sizes_of(name): name for name in names}.items()
        for count in in_order
    ]


def _token_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise BadInputError(f"--tokens takes counts from 1 to 999999, got '{text}'")
    return int(text)


def check_zipf(zipf: float | None) -> None:
    if zipf is not None and not 0 <= zipf <= MOST_ZIPF:
        raise BadInputError(f"--zipf must be from 0 to {MOST_ZIPF}, got {zipf}")


def sizes_of(shape: str) -> tuple[int, ...]:
    if re.fullmatch(r"([1-9][0-9]{0,5}x){3}[1-9][0-9]{0,5}", shape):
        sizes = tuple(map(int, shape.split("x")))
        if sizes[1] > sizes[0]:
            raise BadInputError(f"the shape {shape} has a top-k above its experts")
        return sizes
    presets = {path.stem: path for path in sorted((ROOT / "presets").glob("*.json"))}
    if shape not in presets:
        raise BadInputError(
            f"a shape is EXPERTSxTOP_KxHIDDENxINTER or one of {', '.join(presets)}; got '{shape}'"
        )
    preset = json.loads(presets[shape].read_bytes())
    # Latent experts work at a width of their own.
    return tuple({**preset, **preset.get("latent", {})}[size] for size in SIZES)


def by_shape(cells: list[Cell]) -> list[list[Cell]]:
    names = dict.fromkeys(cell.shape for cell in cells)
    return [[cell for cell in cells if cell.shape == name] for name in names]
