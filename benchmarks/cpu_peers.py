#!/usr/bin/env python3
"""Times Qwen3-30B-A3B's experts on the CPU: moekit in bf16, beside transformers in bf16 and fp32."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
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
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
# batched_mm copies an expert's weights for every slot: 77 GB at 512 tokens in fp32.
MAX_BATCHED_TOKENS = 8
# A peer this many times slower than the best peer is not timed any further.
OUT_OF_THE_RACE = 3
# The row error allowed against transformers in fp32, as for any bf16 kernel.
ERROR_LIMIT = 1e-2
ROUTINGS = 61

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Contender:
    run: Experts
    dtype: torch.dtype
    seconds: list[float] = field(default_factory=list)


@dataclass
class Cell:
    tokens: int
    touched_experts: float
    error: float
    seconds: dict[str, float]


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
        {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INTER},
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts: nn.Module = Qwen3MoeExperts(config)
    experts.gate_up_proj = nn.Parameter(gate_up, requires_grad=False)
    experts.down_proj = nn.Parameter(down, requires_grad=False)
    return experts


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


def measure(tokens: int, contenders: dict[str, Contender], seconds: float) -> Cell:
    x = torch.randn(tokens, HIDDEN).bfloat16()
    weights = torch.randn(tokens, TOP_K).softmax(-1).bfloat16()
    inputs = {dtype: (x.to(dtype), weights.to(dtype)) for dtype in TYPES.values()}
    routings = [torch.rand(tokens, EXPERTS).topk(TOP_K).indices for _ in range(ROUTINGS)]

    def call(contender: Contender, ids: Tensor) -> Tensor:
        return contender.run(inputs[contender.dtype][0], ids, inputs[contender.dtype][1])

    # This warms each contender up too.
    outputs = {name: call(contender, routings[-1]) for name, contender in contenders.items()}
    expected = outputs["eager fp32"]
    error = ((outputs["moekit"] - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    # Contenders take turns, and each call has a new routing, so that none finds its weights in cache.
    next_routing = itertools.cycle(routings)
    racing = dict(contenders)
    deadline = time.perf_counter() + seconds
    while len(racing["moekit"].seconds) < 5 or time.perf_counter() < deadline:
        for contender in racing.values():
            ids = next(next_routing)
            start = time.perf_counter()
            call(contender, ids)
            contender.seconds.append(time.perf_counter() - start)
        best = {name: min(contender.seconds) for name, contender in racing.items() if name != "moekit"}
        for name, fastest in best.items():
            if fastest > OUT_OF_THE_RACE * min(best.values()):
                del racing[name]
    return Cell(
        tokens,
        sum(len(set(ids.flatten().tolist())) for ids in routings) / ROUTINGS,
        error,
        {name: median(contender.seconds) for name, contender in contenders.items()},
    )


def speedup(cell: Cell) -> float:
    return min(seconds for name, seconds in cell.seconds.items() if name != "moekit") / cell.seconds["moekit"]


def print_table(cells: list[Cell], bandwidth: float, flops: float) -> None:
    def row(title: str, text: Callable[[Cell], str]) -> None:
        print(f"| {title:<24} | " + " | ".join(f"{text(cell):>8}" for cell in cells) + " |")

    def milliseconds(name: str) -> Callable[[Cell], str]:
        return lambda cell: f"{cell.seconds[name] * 1e3:.2f}" if name in cell.seconds else "not run"

    def share(work: Callable[[Cell], float], ceiling: float) -> Callable[[Cell], str]:
        return lambda cell: f"{work(cell) / cell.seconds['moekit'] / ceiling:.0%}"

    row("Tokens", lambda cell: str(cell.tokens))
    row("-" * 24, lambda _: "-------:")
    for name in dict.fromkeys(name for cell in cells for name in cell.seconds):
        row(f"{name}, ms", milliseconds(name))
    row("Speed over the best peer", lambda cell: f"{speedup(cell):.2f}")
    row("Share of read bandwidth", share(lambda cell: 2 * EXPERT_WEIGHTS * cell.touched_experts, bandwidth))
    row("Share of SGEMM rate", share(lambda cell: 2 * EXPERT_WEIGHTS * TOP_K * cell.tokens, flops))
    row("Worst row error", lambda cell: f"{cell.error:.1e}")
    print(f"\nGeometric mean of the speeds over the best peer: {geometric_mean(map(speedup, cells)):.2f}")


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
    options = parser.parse_args()
    if min(*options.tokens, options.threads) < 1:
        parser.error("--tokens and --threads must be at least 1")

    torch.manual_seed(1)
    gate_up, down = random_weights(2 * INTER, HIDDEN), random_weights(HIDDEN, INTER)
    torch.set_num_threads(options.threads)
    stored = {dtype: (gate_up.to(dtype), down.to(dtype)) for dtype in TYPES.values()}

    def ours(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moekit.fused_experts(x, gate_up, down, ids, weights)

    cells = []
    for tokens in options.tokens:
        contenders = {"moekit": Contender(ours, torch.bfloat16)}
        for implementation, (name, dtype) in itertools.product(IMPLEMENTATIONS, TYPES.items()):
            if implementation != "batched_mm" or tokens <= MAX_BATCHED_TOKENS:
                contenders[f"{implementation} {name}"] = Contender(
                    peer(implementation, *stored[dtype]), dtype
                )
        cells.append(measure(tokens, contenders, options.seconds))
    bandwidth, flops = read_bandwidth(stored[torch.float32][0]), sgemm_rate()

    print(f"{describe_processor()}, {options.threads} threads, {moekit.last_kernel()}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Reads {bandwidth / 1e9:.1f} GB/s; SGEMM runs at {flops / 1e9:.0f} GFLOP/s\n")
    print_table(cells, bandwidth, flops)
    if not all(cell.error <= ERROR_LIMIT for cell in cells):
        print(f"moekit differs from transformers in fp32 by more than {ERROR_LIMIT}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
