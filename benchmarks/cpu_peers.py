#!/usr/bin/env python3
"""Times a layer's experts on the CPU: moekit, beside transformers and llama.cpp."""

import argparse
import itertools
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch import Tensor, nn

import moekit
from comparison.cells import BadInputError, check_zipf, sizes_of
from comparison.workload import expert_chances
from cpu_contenders import Contender, Shape, format_contenders, random_weights, transformers_contenders
from ggml_experts import Ggml, installed_folder

FORMATS = ("fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
# bf16 stored as [in, out], and int4 with a scale for each 32 inputs.
VARIANTS = ("transposed", "int4_g32")
PEERS = ("transformers", "llama.cpp")
# batched_mm copies an expert's weights for every slot: for qwen3_30b, 77 GB at 512 tokens in fp32.
MAX_BATCHED_BYTES = 2 << 30
# An implementation of transformers this many times slower than its best is not timed any further.
OUT_OF_THE_RACE = 3
# The row error allowed against the same weights in fp32, as for any kernel with bf16 tokens.
ERROR_LIMIT = 1e-2
# Peers round more: transformers to bf16 after each step, and llama.cpp each GEMM's input to 8 bits.
PEER_ERROR_LIMIT = 2e-2
ROUTINGS = 61
COLUMNS = {
    "Tokens": 6,
    "Experts": 18,
    "Kernel": 31,
    "ms": 8,
    "Over our bf16": 13,
    "Over transformers": 17,
    "Over llama.cpp": 14,
    "Of bandwidth": 12,
    "Of SGEMM": 8,
    "Row error": 9,
}


@dataclass
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


def load_ggml(folder: Path | None, threads: int) -> Ggml | None:
    if folder is None:
        print("llama.cpp is left out, as it is not installed: pip install llama-cpp-python")
        return None
    ggml = Ggml(folder, threads)
    print(f"llama.cpp with ggml {ggml.version().decode()} ({', '.join(ggml.features)})")
    return ggml


def timed(call: Callable[..., Tensor], *arguments: Tensor) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def read_bandwidth(weights: Tensor) -> float:
    """Bytes a second: the best of a sum and of a matrix-vector product over fp32 `weights`."""
    rows = weights.flatten(0, 1)
    vector = torch.randn(rows.shape[1])
    return rows.nbytes / min(min(timed(torch.sum, rows), timed(torch.mv, rows, vector)) for _ in range(4))


def sgemm_rate() -> float:
    """FLOP a second: the best of torch's two libraries, BLAS and oneDNN."""
    size = 4096 if torch.get_num_threads() >= 8 else 2048
    left, right = torch.randn(size, size), torch.randn(size, size)
    products = [(left, right)]
    if torch.backends.mkldnn.is_available():
        products.append((left.to_mkldnn(), right.to_mkldnn()))
    return 2 * size**3 / min(timed(nn.functional.linear, *pair) for pair in products for _ in range(4))


def draw_routing(shape: Shape, tokens: int, zipf: float | None) -> Tensor:
    """Each draw favours other experts, so that skew does not keep their weights in cache."""
    return torch.multinomial(expert_chances(shape.experts, zipf).expand(tokens, -1), shape.top_k)


def row_error(contender: Contender, shape: Shape, routing: Tensor) -> float:
    """The worst of as many rows as the busiest expert has, which go to the first top_k experts.

    The batch keeps its other tokens, since its length picks the kernel.
    """
    checked = int(routing.flatten().bincount().max())
    ids = torch.cat([torch.rand(checked, shape.top_k).argsort(), routing[checked:]])
    x, weights = shape.draw_batch(len(ids))
    y = contender.prepare(x, ids, weights)()
    x, ids, weights, y = (tensor[:checked] for tensor in (x, ids, weights, y))
    gate_up, down = contender.values()
    gate, up = (x.float() @ gate_up.mT).chunk(2, dim=-1)
    rows = (nn.functional.silu(gate) * up) @ down.mT
    truth = torch.einsum("eth,te->th", rows, torch.zeros(ids.shape).scatter(1, ids, weights.float()))
    return float(((y - truth).norm(dim=1) / truth.norm(dim=1)).max())


def race(
    contenders: dict[str, Contender], shape: Shape, routings: list[Tensor], seconds: float
) -> dict[str, float]:
    """Median times. Contenders take turns, each with a new routing, so none finds its weights in cache."""
    x, weights = shape.draw_batch(len(routings[0]))
    next_routing = itertools.cycle(routings)

    def time_call(contender: Contender) -> float:
        return timed(contender.prepare(x, next(next_routing), weights))

    for contender in contenders.values():
        time_call(contender)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    racing = dict(contenders)
    deadline = time.perf_counter() + seconds
    while len(times["moekit bf16"]) < 5 or time.perf_counter() < deadline:
        # A call's fixed cost depends on what its predecessor left in the caches.
        for name in random.sample(list(racing), len(racing)):
            times[name].append(time_call(racing[name]))
        best = {name: min(times[name]) for name in racing if racing[name].engine == "transformers"}
        for name, fastest in best.items():
            if fastest > OUT_OF_THE_RACE * min(best.values()):
                del racing[name]
    return {name: median(values) for name, values in times.items()}


def print_row(cells: list[str]) -> None:
    padded = (cell.rjust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    print(f"| {' | '.join(padded)} |", flush=True)


def compare(
    contenders: dict[str, Contender], shape: Shape, routings: list[Tensor], seconds: float, ceilings: Ceilings
) -> tuple[float | None, bool]:
    """Prints a row for each contender. Returns bf16's speed over transformers, and whether all was right."""
    tokens = len(routings[0])
    touched = sum(len(ids.unique()) for ids in routings) / len(routings) / shape.experts
    flops = 2 * shape.expert_weights * shape.top_k * tokens
    times = race(contenders, shape, routings, seconds)
    best_peer = min(
        (times[name] for name in times if contenders[name].engine == "transformers"), default=None
    )
    right = True
    for name, contender in contenders.items():
        error = row_error(contender, shape, routings[0])
        right &= error <= (ERROR_LIMIT if contender.engine == "moekit" else PEER_ERROR_LIMIT)
        print_row(
            [
                str(tokens),
                name,
                str(moekit.last_kernel()) if contender.engine == "moekit" else "",
                f"{times[name] * 1e3:.3f}",
                f"{times['moekit bf16'] / times[name]:.2f}",
                "" if best_peer is None else f"{best_peer / times[name]:.2f}",
                "" if contender.rival is None else f"{times[contender.rival] / times[name]:.2f}",
                f"{touched * contender.weight_bytes / times[name] / ceilings.bytes_per_second:.0%}",
                f"{flops / times[name] / ceilings.flops_per_second:.0%}",
                f"{error:.1e}",
            ]
        )
    return None if best_peer is None else best_peer / times["moekit bf16"], right


def describe_processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = set(facts.get("flags", "").split()) & {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
    return f"{facts.get('model name', 'unnamed processor')} ({', '.join(sorted(flags)) or 'no AVX2'})"


def check_memory(shape: Shape, formats: int) -> None:
    """Beside the bf16 weights there is a copy in fp32, and one in each other format."""
    needed = shape.experts * shape.expert_weights * (8 + formats)
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise BadInputError(
            f"this shape needs about {needed / 1e9:.0f} GB of memory, and there are {present / 1e9:.0f}"
        )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3_30b", help="a preset, or EXPERTSxTOP_KxHIDDENxINTER")
    parser.add_argument("--zipf", type=float, metavar="A", help="Zipf routing with this exponent")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=2, help="for each token count, over all contenders")
    parser.add_argument(
        "--formats",
        nargs="*",
        choices=FORMATS + VARIANTS,
        default=["transposed", "fp8", "mxfp4", "nvfp4", "int4", "int4_g32"],
        help="what to time beside bf16",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--no-peers", action="store_const", const=(), dest="peers", help="time only moekit")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        default=installed_folder(),
        metavar="FOLDER",
        help="where libggml.so is; by default in the package llama-cpp-python",
    )
    return parser


@torch.no_grad()
def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if min(*options.tokens, options.threads) < 1:
        parser.error("--tokens and --threads must be at least 1")
    try:
        shape = Shape(*sizes_of(options.shape))
        check_zipf(options.zipf)
        check_memory(shape, len(options.formats))
    except BadInputError as error:
        parser.error(str(error))

    print(f"{describe_processor()}, {options.threads} threads, torch {torch.__version__}")
    routing = f"Zipf routing with exponent {options.zipf}" if options.zipf else "uniform routing"
    print(f"{options.shape}: {'x'.join(map(str, shape))}, SwiGLU without biases, {routing}")
    try:
        ggml = load_ggml(options.llama_cpp, options.threads) if "llama.cpp" in options.peers else None
    except OSError as error:
        parser.error(f"llama.cpp cannot be timed: {error}")

    random.seed(1)
    torch.manual_seed(1)
    gate_up = random_weights(shape.experts, 2 * shape.inter, shape.hidden)
    down = random_weights(shape.experts, shape.hidden, shape.inter)
    torch.set_num_threads(options.threads)
    ceilings = Ceilings(read_bandwidth(gate_up.float()), sgemm_rate())
    print(
        f"Reads {ceilings.bytes_per_second / 1e9:.1f} GB/s; "
        f"SGEMM runs at {ceilings.flops_per_second / 1e9:.0f} GFLOP/s",
        flush=True,
    )

    contenders: dict[str, Contender] = {}
    for format in ("bf16", *options.formats):
        try:
            contenders |= format_contenders(format, shape, [gate_up, down], ggml)
        except ValueError as error:
            parser.error(f"{format} cannot take this shape: {error}")
    if "transformers" in options.peers:
        contenders |= transformers_contenders(shape, [gate_up, down])

    print()
    print_row(list(COLUMNS))
    print_row(["-" * (width - 1) + ":" for width in COLUMNS.values()])
    results = []
    for tokens in options.tokens:
        batched_bytes = tokens * shape.top_k * shape.expert_weights * torch.float32.itemsize
        able = {
            name: contender
            for name, contender in contenders.items()
            if batched_bytes <= MAX_BATCHED_BYTES or not name.startswith("batched_mm")
        }
        routings = [draw_routing(shape, tokens, options.zipf) for _ in range(ROUTINGS)]
        results.append(compare(able, shape, routings, options.seconds, ceilings))
    if speeds := [speed for speed, _ in results if speed is not None]:
        print(f"\nGeometric mean of bf16's speeds over transformers' best: {geometric_mean(speeds):.2f}")
    if not all(right for _, right in results):
        print(
            f"A row error is over its limit: {ERROR_LIMIT}, or {PEER_ERROR_LIMIT} for a peer", file=sys.stderr
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
