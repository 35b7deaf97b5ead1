#!/usr/bin/env python3
"""Times Qwen3-30B-A3B's experts on the CPU: moekit in bf16 and quantised, beside transformers."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moekit

EXPERTS, TOP_K, HIDDEN, INTER = 128, 8, 2048, 768
EXPERT_WEIGHTS = 3 * HIDDEN * INTER
TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
FORMATS = ("fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
# batched_mm copies an expert's weights for every slot: 77 GB at 512 tokens in fp32.
MAX_BATCHED_TOKENS = 8
# A peer this many times slower than the best peer is not timed any further.
OUT_OF_THE_RACE = 3
# The row error allowed against the same weights in fp32, as for any kernel with bf16 tokens.
ERROR_LIMIT = 1e-2
ROUTINGS = 61
COLUMNS = {
    "Tokens": 6,
    "Experts": 18,
    "ms": 8,
    "Over our bf16": 13,
    "Over best peer": 14,
    "Of bandwidth": 12,
    "Of SGEMM": 8,
    "Row error": 9,
}

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Contender:
    run: Experts
    weight_bytes: int
    dtype: torch.dtype = torch.bfloat16
    # For moekit's own: the first TOP_K experts, computed in fp32 from the values that the weights stand for.
    expected: Experts | None = None

    @property
    def is_peer(self) -> bool:
        return self.expected is None


@dataclass
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


def random_weights(outputs: int, inputs: int) -> Tensor:
    weights = torch.empty(EXPERTS, outputs, inputs, dtype=torch.bfloat16)

    def draw(expert: int) -> None:
        generator = torch.Generator().manual_seed(expert * inputs + 1)
        weights[expert] = torch.empty(outputs, inputs).normal_(std=inputs**-0.5, generator=generator)

    # One generator would take seconds.
    with ThreadPoolExecutor(
        torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        list(pool.map(draw, range(EXPERTS)))
    return weights


def peer(implementation: str, gate_up: Tensor, down: Tensor) -> Experts:
    config = Qwen3MoeConfig.from_dict(
        {"num_experts": len(down), "hidden_size": HIDDEN, "moe_intermediate_size": INTER},
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts: nn.Module = Qwen3MoeExperts(config)
    experts.gate_up_proj = nn.Parameter(gate_up, requires_grad=False)
    experts.down_proj = nn.Parameter(down, requires_grad=False)
    return experts


def ours(format: str, gate_up: Tensor, down: Tensor) -> Contender:
    if format == "bf16":
        return Contender(
            lambda x, ids, weights: moekit.fused_experts(x, gate_up, down, ids, weights),
            gate_up.nbytes + down.nbytes,
            expected=peer("eager", gate_up[:TOP_K].float(), down[:TOP_K].float()),
        )
    codes = [moekit.quantize(matrices, format) for matrices in (gate_up, down)]
    values = [moekit.quantize(part[:TOP_K], format).dequantize(torch.float32) for part in (gate_up, down)]
    return Contender(
        lambda x, ids, weights: moekit.fused_experts(x, codes[0], codes[1], ids, weights),
        codes[0].nbytes + codes[1].nbytes,
        expected=peer("eager", *values),
    )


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


def draw_batch(tokens: int) -> tuple[Tensor, Tensor]:
    return torch.randn(tokens, HIDDEN).bfloat16(), torch.randn(tokens, TOP_K).softmax(-1).bfloat16()


def draw_routing(tokens: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts).topk(TOP_K).indices


def row_error(run: Experts, expected: Experts, tokens: int) -> float:
    """The worst, with as many rows for each expert as the timed calls have on average."""
    x, weights = draw_batch(max(1, tokens * TOP_K // EXPERTS))
    ids = draw_routing(len(x), TOP_K)
    truth = expected(x.float(), ids, weights.float())
    return float(((run(x, ids, weights) - truth).norm(dim=1) / truth.norm(dim=1)).max())


def race(contenders: dict[str, Contender], routings: list[Tensor], seconds: float) -> dict[str, float]:
    """Median times. Contenders take turns, each with a new routing, so none finds its weights in cache."""
    x, weights = draw_batch(len(routings[0]))
    inputs = {dtype: (x.to(dtype), weights.to(dtype)) for dtype in TYPES.values()}
    next_routing = itertools.cycle(routings)

    def time_call(contender: Contender) -> float:
        tokens, routing_weights = inputs[contender.dtype]
        return timed(contender.run, tokens, next(next_routing), routing_weights)

    for contender in contenders.values():
        time_call(contender)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    racing = dict(contenders)
    deadline = time.perf_counter() + seconds
    while len(times["moekit bf16"]) < 5 or time.perf_counter() < deadline:
        for name, contender in racing.items():
            times[name].append(time_call(contender))
        best = {name: min(times[name]) for name, contender in racing.items() if contender.is_peer}
        for name, fastest in best.items():
            if fastest > OUT_OF_THE_RACE * min(best.values()):
                del racing[name]
    return {name: median(values) for name, values in times.items()}


def print_row(cells: list[str]) -> None:
    padded = (cell.rjust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    print(f"| {' | '.join(padded)} |", flush=True)


def compare(
    tokens: int, contenders: dict[str, Contender], seconds: float, ceilings: Ceilings
) -> tuple[float | None, bool]:
    """Prints a row for each contender. Returns bf16's speed over the best peer, and whether all was right."""
    routings = [draw_routing(tokens, EXPERTS) for _ in range(ROUTINGS)]
    touched = sum(len(ids.unique()) for ids in routings) / ROUTINGS / EXPERTS
    times = race(contenders, routings, seconds)
    best_peer = min((times[name] for name in times if contenders[name].is_peer), default=None)
    right = True
    for name, contender in contenders.items():
        error = None if contender.expected is None else row_error(contender.run, contender.expected, tokens)
        right &= error is None or error <= ERROR_LIMIT
        print_row(
            [
                str(tokens),
                name,
                f"{times[name] * 1e3:.3f}",
                f"{times['moekit bf16'] / times[name]:.2f}",
                "" if best_peer is None else f"{best_peer / times[name]:.2f}",
                f"{touched * contender.weight_bytes / times[name] / ceilings.bytes_per_second:.0%}",
                f"{2 * EXPERT_WEIGHTS * TOP_K * tokens / times[name] / ceilings.flops_per_second:.0%}",
                "" if error is None else f"{error:.1e}",
            ]
        )
    return None if best_peer is None else best_peer / times["moekit bf16"], right


def describe_processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = set(facts.get("flags", "").split()) & {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
    return f"{facts.get('model name', 'unnamed processor')} ({', '.join(sorted(flags)) or 'no AVX2'})"


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=2, help="for each token count, over all contenders")
    parser.add_argument(
        "--formats",
        nargs="*",
        choices=FORMATS,
        default=["fp8", "mxfp4", "nvfp4", "int4"],
        help="the quantised formats to time beside bf16",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only moekit")
    options = parser.parse_args()
    if min(*options.tokens, options.threads) < 1:
        parser.error("--tokens and --threads must be at least 1")

    torch.manual_seed(1)
    gate_up, down = random_weights(2 * INTER, HIDDEN), random_weights(HIDDEN, INTER)
    torch.set_num_threads(options.threads)
    stored = {dtype: (gate_up.to(dtype), down.to(dtype)) for dtype in TYPES.values()}
    ceilings = Ceilings(read_bandwidth(stored[torch.float32][0]), sgemm_rate())
    print(f"{describe_processor()}, {options.threads} threads")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        f"Reads {ceilings.bytes_per_second / 1e9:.1f} GB/s; "
        f"SGEMM runs at {ceilings.flops_per_second / 1e9:.0f} GFLOP/s",
        flush=True,
    )

    contenders = {}
    for format in ("bf16", *options.formats):
        contender = contenders[f"moekit {format}"] = ours(format, gate_up, down)
        x, weights = draw_batch(1)
        contender.run(x, draw_routing(1, EXPERTS), weights)
        print(f"{format} runs on {moekit.last_kernel()}", flush=True)
    for implementation in () if options.no_peers else IMPLEMENTATIONS:
        for name, dtype in TYPES.items():
            size = sum(tensor.nbytes for tensor in stored[dtype])
            contenders[f"{implementation} {name}"] = Contender(
                peer(implementation, *stored[dtype]), size, dtype
            )

    print()
    print_row(list(COLUMNS))
    print_row(["-" * (width - 1) + ":" for width in COLUMNS.values()])
    results = []
    for tokens in options.tokens:
        able = {
            name: contender
            for name, contender in contenders.items()
            if tokens <= MAX_BATCHED_TOKENS or not name.startswith("batched_mm")
        }
        results.append(compare(tokens, able, options.seconds, ceilings))
    if speeds := [speed for speed, _ in results if speed is not None]:
        print(f"\nGeometric mean of bf16's speeds over the best peer: {geometric_mean(speeds):.2f}")
    if not all(right for _, right in results):
        print(f"moekit differs from transformers in fp32 by more than {ERROR_LIMIT}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
