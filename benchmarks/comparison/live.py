"""Times moekit beside the installed peers, in this process and on the same tensors."""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch import Tensor

import moekit
from comparison import engines, files
from comparison.cells import INPUT_FORMATS, SIZES, BadInputError, Cell, Json, by_shape
from comparison.results import FORMAT_VERSION, file_for
from comparison.timing import Replay
from comparison.workload import Batch, Call, Layer

# How far a row of a peer's output may lie from moekit's. In 16 bits each may be 1e-2 from the exact one. A
# peer that leaves the inputs of fp8 weights in bf16 lacks three roundings of up to 2^-4: x meets the gate
# and the up projection, and their product the down projection.
ERROR_LIMITS = {"bf16": 2e-2, "mxfp4": 2e-2, "fp8": 3**0.5 * 2**-4}
DEFAULT_TIME_MS = 100


@torch.inference_mode()
def run(cells: list[Cell], arguments: argparse.Namespace, folder: Path) -> list[Path]:
    """Returns a file for each shape, which is saved after each cell."""
    device = _device(arguments.device)
    peers = engines.select(arguments.peers)
    saved = []
    for group in by_shape(cells):
        try:
            layer = Layer(group[0].sizes, group[0].format, device)
        except (ValueError, torch.OutOfMemoryError) as error:
            raise BadInputError(f"cannot make {group[0].shape}: {error}") from error
        report = _outline(group[0], device, arguments)
        saved.append(file_for(group[0], folder))
        for cell in group:
            ours, *theirs = _measure_cell(layer, cell.tokens, peers, arguments)
            report["results"].append(ours)
            report["peers"] += theirs
            files.replace(saved[-1], json.dumps(report, indent=1))
            times = [f"{row['engine']} {row['time_us']:.1f}" for row in (ours, *theirs) if "time_us" in row]
            print(f"{cell.shape}, {cell.tokens} tokens, us: {', '.join(times)}", file=sys.stderr, flush=True)
        del layer
    return saved


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = "cuda:0" if name == "cuda" else name
    if name not in known:
        raise BadInputError(f"PyTorch has no device {name}, only {', '.join(known)}")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name)


def _outline(cell: Cell, device: torch.device, arguments: argparse.Namespace) -> Json:
    on_gpu = device.type == "cuda"
    return {
        "format_version": FORMAT_VERSION,
        "environment": {"device_name": torch.cuda.get_device_name(device) if on_gpu else "a CPU"},
        "shape": {**dict(zip(SIZES, cell.sizes, strict=True)), "ep": 1, "layout": "default", "bias": False},
        "method": {
            "routing": "uniform" if arguments.zipf is None else "zipf",
            "zipf": arguments.zipf,
            "hot": 0,
            "launch": "graph" if on_gpu else "eager",
            "batch_invariant": arguments.batch_invariant,
        },
        "results": [],
        "peers": [],
    }


def _measure_cell(
    layer: Layer, tokens: int, peers: list[engines.Engine], arguments: argparse.Namespace
) -> list[Json]:
    """moekit's row, then each peer's."""
    batches = layer.batches(tokens, arguments.zipf)
    time_ms = arguments.time_ms or DEFAULT_TIME_MS
    input_format = INPUT_FORMATS[layer.format]
    gate_up, down = layer.quantized or layer.plain

    def call(batch: Batch) -> Tensor:
        return moekit.fused_experts(
            batch.x,
            gate_up,
            down,
            batch.ids,
            batch.weights,
            input_format=input_format,
            batch_invariant=arguments.batch_invariant,
        )

    replay = Replay(call, batches, captures=layer.device.type == "cuda")
    ours = {
        "engine": "moekit",
        "tactic": "auto",
        "kernel": moekit.last_kernel(),
        "activation": "swiglu",
        "input_format": input_format,
        "status": "ok",
        "time_us": replay.time_us(time_ms),
    }
    theirs = [
        {"engine": peer.name, **_measure_peer(peer, layer, batches, replay.output, time_ms)}
        for peer in peers
        if layer.format in peer.formats
    ]
    common = {"tokens": tokens, "format": layer.format, **layer.work(batches)}
    return [common | row for row in (ours, *theirs)]


def _measure_peer(
    peer: engines.Engine, layer: Layer, batches: list[Batch], expected: Tensor, time_ms: float
) -> Json:
    if reason := peer.obstacle(layer.device):
        return {"status": "skipped", "reason": reason}
    captures = peer.captures and layer.device.type == "cuda"
    try:
        settings = peer.settings(layer, len(expected))
        setting = _fastest(settings, batches, captures, time_ms / 10)
        replay = Replay(settings[setting], batches, captures)
        time_us = replay.time_us(time_ms)
    except Exception as error:  # Peers refuse shapes and GPUs with exceptions of every kind.
        return {"status": "skipped", "reason": engines.describe(error)}
    row: Json = {"version": peer.version, "setting": setting, "launch": "graph" if captures else "eager"}
    distance = (replay.output.float() - expected).norm(dim=1) / expected.norm(dim=1, dtype=torch.float32)
    if not (worst := distance.max().item()) <= ERROR_LIMITS[layer.format]:
        return row | {"status": "failed", "reason": f"a row of its output is {worst:.2g} from moekit's"}
    return row | {"status": "ok", "time_us": time_us, "error": worst}


def _fastest(settings: dict[str, Call], batches: list[Batch], captures: bool, time_ms: float) -> str:
    """If no setting runs, the first, so that its own error is the one reported."""
    times = dict.fromkeys(settings, float("inf"))
    for name, call in settings.items() if len(settings) > 1 else ():
        try:
            times[name] = Replay(call, batches, captures).time_us(time_ms)
        except Exception as error:  # Such as a tile that needs more shared memory than this GPU has.
            print(f"  {name} is left out: {engines.describe(error)}", file=sys.stderr)
    return min(times, key=times.__getitem__)
