#!/usr/bin/env python3
"""Times the experts' forward plus backward pass, and measures the memory that lives between the two."""

import argparse
import csv
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

import torch
from torch import Tensor

import moekit
from comparison.cells import RECORDED_TIMES, SIZES, BadInputError, Cell, read_grid, select
from comparison.tables import Table, as_markdown, as_text
from comparison.timing import Replay
from comparison.workload import Batch, Call, Layer

TARGET_TOKENS = 16384
TARGET_TFLOPS = 520
TARGET_SPEED = 1.15
TARGET_SAVED = 1.1
# Both sides round to bf16 at points of their own.
ERROR_LIMIT = 2e-2


@dataclass
class Step:
    """One implementation's training step."""

    forward: Call
    parameters: list[Tensor]
    y_gradient: Tensor

    def gradients(self, batch: Batch) -> tuple[Tensor, ...]:
        inputs = [batch.x, batch.weights, *self.parameters]
        return torch.autograd.grad(self.forward(batch), inputs, self.y_gradient)

    def time_us(self, batches: list[Batch], duration_ms: float) -> float:
        return Replay(lambda batch: self.gradients(batch)[0], batches, captures=False).time_us(duration_ms)

    def saved_bytes(self, batch: Batch) -> int:
        """Of all that autograd holds after the forward pass, less the weights."""
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.forward(batch)
        return sum(storages.values()) - sum(storages.get(p.data_ptr(), 0) for p in self.parameters)


@dataclass
class Result:
    cell: Cell
    time_us: float
    flops: float
    # Over the bytes of x and of GEMM 1's output. Not measured with frozen weights.
    saved_share: float | None = None
    peer_us: float | None = None
    error: float | None = None

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @property
    def speed(self) -> float | None:
        return self.peer_us / self.time_us if self.peer_us else None


def full_training(layer: Layer, y_gradient: Tensor) -> Step:
    gate_up, down = (weight.requires_grad_() for weight in layer.plain)
    return Step(
        lambda batch: moekit.fused_experts(batch.x, gate_up, down, batch.ids, batch.weights),
        [gate_up, down],
        y_gradient,
    )


def frozen_training(layer: Layer, rank: int, y_gradient: Tensor) -> Step:
    def factor(outputs: int, inputs: int) -> Tensor:
        matrices = y_gradient.new_empty(layer.experts, outputs, inputs)
        return matrices.normal_(std=inputs**-0.5).requires_grad_()

    gate_up, down = layer.quantized or layer.plain
    first, second = (
        moekit.Lora(factor(rank, inputs), factor(outputs, rank), scale=0.5) if rank else None
        for outputs, inputs in ((2 * layer.inter, layer.hidden), (layer.hidden, layer.inter))
    )
    return Step(
        lambda batch: moekit.fused_experts(
            batch.x, gate_up, down, batch.ids, batch.weights, gate_up_lora=first, down_lora=second
        ),
        [matrices for lora in (first, second) if lora for matrices in (lora.a, lora.b)],
        y_gradient,
    )


def transformers_training(layer: Layer, y_gradient: Tensor) -> Step:
    from comparison.engines.transformers import experts_module

    module = experts_module(layer, "grouped_mm").requires_grad_()
    return Step(lambda batch: module(*batch), [module.gate_up_proj, module.down_proj], y_gradient)


def largest_error(ours: Step, theirs: Step, batch: Batch) -> float:
    """Among the gradients, of which the weights' are sampled at their last expert."""

    def sampled(step: Step) -> list[Tensor]:
        return [(part if part.dim() == 2 else part[-1]).float() for part in step.gradients(batch)]

    pairs = zip(sampled(ours), sampled(theirs), strict=True)
    return float(torch.stack([torch.dist(own, other) / other.norm() for own, other in pairs]).max())


def recorded_us(cell: Cell) -> float | None:
    key = ("bf16", *map(str, (*cell.sizes, cell.tokens)))
    with RECORDED_TIMES.open(newline="") as file:
        for line in csv.DictReader(file):
            if tuple(line[column] for column in ("format", *SIZES, "tokens")) == key:
                return float(line["transformers_train_us"] or 0) or None
    return None


def measure(cell: Cell, arguments: argparse.Namespace, device: torch.device) -> Result:
    layer = Layer(cell.sizes, arguments.format, device)
    batches = layer.batches(cell.tokens, arguments.zipf)
    for batch in batches:
        batch.x.requires_grad_()
        batch.weights.requires_grad_()
    x = batches[0].x
    y_gradient = torch.randn_like(x)
    slots = cell.tokens * layer.top_k
    # A multiply-add with a frozen weight happens twice, and with a trained one three times.
    weights = 3 * layer.hidden * layer.inter
    if is_frozen(arguments):
        step = frozen_training(layer, arguments.rank, y_gradient)
        adapters = arguments.rank * (2 * layer.hidden + 3 * layer.inter)
        return Result(cell, step.time_us(batches, arguments.time_ms), slots * (4 * weights + 6 * adapters))

    step = full_training(layer, y_gradient)
    result = Result(cell, step.time_us(batches, arguments.time_ms), 6 * slots * weights)
    result.saved_share = step.saved_bytes(batches[0]) / (x.nbytes + slots * 2 * layer.inter * x.itemsize)
    if arguments.transformers:
        peer = transformers_training(layer, y_gradient)
        result.peer_us = peer.time_us(batches, arguments.time_ms)
        result.error = largest_error(step, peer, batches[0])
    elif device.type == "cuda" and not arguments.zipf:
        result.peer_us = recorded_us(cell)
    return result


def is_frozen(arguments: argparse.Namespace) -> bool:
    return bool(arguments.rank > 0 or arguments.format != "bf16")


def table_of(results: list[Result], live: bool) -> Table:
    columns: dict[str, tuple[Callable[[Result], object], str]] = {
        "Shape": (lambda result: result.cell.shape, "{}"),
        "Tokens": (lambda result: result.cell.tokens, "{:,}"),
        "Time (us)": (lambda result: result.time_us, "{:,.0f}"),
        "TFLOP/s": (lambda result: result.tflops, "{:.0f}"),
        "Saved": (lambda result: result.saved_share, "{:.3f}x"),
        f"transformers ({'us' if live else 'recorded us'})": (lambda result: result.peer_us, "{:,.0f}"),
        "Speed": (lambda result: result.speed, "{:.2f}x"),
        "Error": (lambda result: result.error, "{:.1e}"),
    }
    shown = {
        name: ["-" if (value := read(result)) is None else form.format(value) for result in results]
        for name, (read, form) in columns.items()
        if any(read(result) is not None for result in results)
    }
    return [list(shown), *map(list, zip(*shown.values(), strict=True))]


def verdict(results: list[Result], grid: list[Cell]) -> str:
    mean = geometric_mean(result.tflops for result in results)
    speeds = [result.speed for result in results if result.speed]
    shares = [result.saved_share for result in results if result.saved_share]
    cells = {(result.cell.sizes, result.cell.tokens) for result in results}
    if cells != {(cell.sizes, TARGET_TOKENS) for cell in grid} or len(speeds) < len(results):
        return (
            f"{mean:.0f} TFLOP/s in geometric mean. The targets are for full training in bf16 of all "
            f"the grid's shapes at {TARGET_TOKENS} tokens."
        )
    targets = {
        f"{mean:.0f} TFLOP/s in geometric mean (needs {TARGET_TFLOPS})": mean >= TARGET_TFLOPS,
        f"{min(speeds):.2f}x transformers at worst (needs {TARGET_SPEED})": min(speeds) >= TARGET_SPEED,
        f"{max(shares):.3f}x x and GEMM 1's output saved (at most {TARGET_SAVED})": max(shares)
        <= TARGET_SAVED,
    }
    return "\n".join(f"{'Met' if met else 'Missed'}: {text}." for text, met in targets.items())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", help="as for grid.py (default: the grid's)")
    parser.add_argument("--tokens", default=str(TARGET_TOKENS), help="counts, separated by commas")
    parser.add_argument("--format", default="bf16", help="of the weights; quantised ones are frozen")
    parser.add_argument("--rank", type=int, default=0, help="freeze the weights, and train adapters")
    parser.add_argument("--zipf", type=float, help="skew the routing by this exponent")
    parser.add_argument("--transformers", action="store_true", help="run it too, and compare the gradients")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--time-ms", type=float, default=100, help="for each time (default: 100)")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    arguments = parser.parse_args()
    if arguments.rank < 0:
        parser.error(f"--rank must not be negative, got {arguments.rank}")
    if not 0 < arguments.time_ms <= 600_000:
        parser.error(f"--time-ms must be above 0 and at most 600000, got {arguments.time_ms}")
    if arguments.zipf is not None and not 0 <= arguments.zipf <= 8:
        parser.error(f"--zipf must be from 0 to 8, got {arguments.zipf}")
    if arguments.transformers and is_frozen(arguments):
        parser.error("--transformers goes with full training in bf16 only")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    grid = read_grid("bf16")
    try:
        results = [
            measure(cell, arguments, device) for cell in select(grid, arguments.shapes, arguments.tokens)
        ]
    except (BadInputError, ValueError, ModuleNotFoundError, torch.OutOfMemoryError) as error:
        print(f"training.py: {error}", file=sys.stderr)
        return 2
    render = as_markdown if arguments.markdown else as_text
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(name, render(table_of(results, arguments.transformers)), verdict(results, grid), sep="\n\n")
    return 0 if all(result.error is None or result.error <= ERROR_LIMIT for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
