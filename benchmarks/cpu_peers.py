#!/usr/bin/env python3
"""Times Qwen3-30B-A3B's experts on the CPU: moekit, beside transformers and llama.cpp."""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

import moekit
from ggml_experts import Ggml, GgmlExperts, installed_folder

EXPERTS, TOP_K, HIDDEN, INTER = 128, 8, 2048, 768
EXPERT_WEIGHTS = 3 * HIDDEN * INTER
TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
FORMATS = ("fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
# bf16 stored as [in, out], and int4 with a scale for each 32 inputs.
VARIANTS = ("transposed", "int4_g32")
PEERS = ("transformers", "llama.cpp")
# llama.cpp's types that hold the same values in the same number of bits.
GGML_TYPES = {"mxfp4": "MXFP4", "int4_g32": "Q4_0"}
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
# batched_mm copies an expert's weights for every slot: 77 GB at 512 tokens in fp32.
MAX_BATCHED_TOKENS = 8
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
    "ms": 8,
    "Over our bf16": 13,
    "Over transformers": 17,
    "Over llama.cpp": 14,
    "Of bandwidth": 12,
    "Of SGEMM": 8,
    "Row error": 9,
}

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes x, ids and routing weights, and returns the call that is timed.
Prepare = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]


@dataclass
class Contender:
    engine: str
    prepare: Prepare
    weight_bytes: int
    # The values that the first TOP_K experts' weights stand for, in fp32.
    values: list[Tensor]
    # llama.cpp on the same values.
    rival: str | None = None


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


def in_type(dtype: torch.dtype, experts: Experts) -> Prepare:
    return lambda x, ids, weights: partial(experts, x.to(dtype), ids, weights.to(dtype))


def transformers_contenders(gate_up: Tensor, down: Tensor) -> dict[str, Contender]:
    # Importing it takes longer than timing the others.
    import transformers
    from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    print(f"transformers {transformers.__version__}")
    values = [part[:TOP_K].float() for part in (gate_up, down)]
    contenders = {}
    for name, dtype in TYPES.items():
        stored = [nn.Parameter(part.to(dtype), requires_grad=False) for part in (gate_up, down)]
        for implementation in IMPLEMENTATIONS:
            config = Qwen3MoeConfig.from_dict(
                {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INTER},
            )
            config._experts_implementation = implementation
            with torch.device("meta"):
                experts: nn.Module = Qwen3MoeExperts(config)
            experts.gate_up_proj, experts.down_proj = stored
            contenders[f"{implementation} {name}"] = Contender(
                "transformers", in_type(dtype, experts), sum(part.nbytes for part in stored), values
            )
    return contenders


def format_contenders(format: str, gate_up: Tensor, down: Tensor, ggml: Ggml | None) -> dict[str, Contender]:
    """moekit in this format, and llama.cpp if it has the same."""
    transposed = format == "transposed"
    stored: list[Any]
    if format == "bf16" or transposed:
        stored = [part.mT.contiguous() if transposed else part for part in (gate_up, down)]
        values = [part[:TOP_K].float() for part in (gate_up, down)]
    else:
        name, _, group = format.partition("_g")
        quantize = partial(moekit.quantize, format=name, group_size=int(group) if group else None)
        stored = [quantize(part) for part in (gate_up, down)]
        values = [quantize(part[:TOP_K]).dequantize(torch.float32) for part in (gate_up, down)]

    def experts(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moekit.fused_experts(x, stored[0], stored[1], ids, weights, transposed=transposed)

    x, weights = draw_batch(1)
    experts(x, draw_routing(1, EXPERTS), weights)
    print(f"{format} runs on {moekit.last_kernel()}", flush=True)
    ours = Contender("moekit", in_type(torch.bfloat16, experts), sum(part.nbytes for part in stored), values)
    contenders = {f"moekit {format}": ours}
    if ggml is not None and format in GGML_TYPES:
        ours.rival = f"llama.cpp {GGML_TYPES[format]}"
        rival = GgmlExperts(ggml, GGML_TYPES[format], *stored)
        contenders[ours.rival] = Contender("llama.cpp", rival.prepare, rival.nbytes, values)
    return contenders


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


def draw_batch(tokens: int) -> tuple[Tensor, Tensor]:
    return torch.randn(tokens, HIDDEN).bfloat16(), torch.randn(tokens, TOP_K).softmax(-1).bfloat16()


def draw_routing(tokens: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts).topk(TOP_K).indices


def row_error(contender: Contender, tokens: int) -> float:
    """The worst, with as many rows for each expert as the timed calls have on average."""
    x, weights = draw_batch(max(1, tokens * TOP_K // EXPERTS))
    ids = draw_routing(len(x), TOP_K)
    gate_up, down = contender.values
    gate, up = (x.float() @ gate_up.mT).chunk(2, dim=-1)
    rows = (nn.functional.silu(gate) * up) @ down.mT
    truth = torch.einsum("eth,te->th", rows, torch.zeros(ids.shape).scatter(1, ids, weights.float()))
    return float(((contender.prepare(x, ids, weights)() - truth).norm(dim=1) / truth.norm(dim=1)).max())


def race(contenders: dict[str, Contender], routings: list[Tensor], seconds: float) -> dict[str, float]:
    """Median times. Contenders take turns, each with a new routing, so none finds its weights in cache."""
    x, weights = draw_batch(len(routings[0]))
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
    tokens: int, contenders: dict[str, Contender], seconds: float, ceilings: Ceilings
) -> tuple[float | None, bool]:
    """Prints a row for each contender. Returns bf16's speed over transformers, and whether all was right."""
    routings = [draw_routing(tokens, EXPERTS) for _ in range(ROUTINGS)]
    touched = sum(len(ids.unique()) for ids in routings) / ROUTINGS / EXPERTS
    times = race(contenders, routings, seconds)
    best_peer = min(
        (times[name] for name in times if contenders[name].engine == "transformers"), default=None
    )
    right = True
    for name, contender in contenders.items():
        error = row_error(contender, tokens)
        right &= error <= (ERROR_LIMIT if contender.engine == "moekit" else PEER_ERROR_LIMIT)
        print_row(
            [
                str(tokens),
                name,
                f"{times[name] * 1e3:.3f}",
                f"{times['moekit bf16'] / times[name]:.2f}",
                "" if best_peer is None else f"{best_peer / times[name]:.2f}",
                "" if contender.rival is None else f"{times[contender.rival] / times[name]:.2f}",
                f"{touched * contender.weight_bytes / times[name] / ceilings.bytes_per_second:.0%}",
                f"{2 * EXPERT_WEIGHTS * TOP_K * tokens / times[name] / ceilings.flops_per_second:.0%}",
                f"{error:.1e}",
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
    options = parser.parse_args()
    if min(*options.tokens, options.threads) < 1:
        parser.error("--tokens and --threads must be at least 1")

    print(f"{describe_processor()}, {options.threads} threads, torch {torch.__version__}")
    try:
        ggml = load_ggml(options.llama_cpp, options.threads) if "llama.cpp" in options.peers else None
    except OSError as error:
        parser.error(f"llama.cpp cannot be timed: {error}")

    random.seed(1)
    torch.manual_seed(1)
    gate_up, down = random_weights(2 * INTER, HIDDEN), random_weights(HIDDEN, INTER)
    torch.set_num_threads(options.threads)
    ceilings = Ceilings(read_bandwidth(gate_up.float()), sgemm_rate())
    print(
        f"Reads {ceilings.bytes_per_second / 1e9:.1f} GB/s; "
        f"SGEMM runs at {ceilings.flops_per_second / 1e9:.0f} GFLOP/s",
        flush=True,
    )

    contenders: dict[str, Contender] = {}
    for format in ("bf16", *options.formats):
        contenders |= format_contenders(format, gate_up, down, ggml)
    if "transformers" in options.peers:
        contenders |= transformers_contenders(gate_up, down)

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
        print(f"\nGeometric mean of bf16's speeds over transformers' best: {geometric_mean(speeds):.2f}")
    if not all(right for _, right in results):
        print(
            f"A row error is over its limit: {ERROR_LIMIT}, or {PEER_ERROR_LIMIT} for a peer", file=sys.stderr
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
