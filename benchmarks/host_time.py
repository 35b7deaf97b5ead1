#!/usr/bin/env python3
"""Times what an eager `fused_experts` call costs the host, on Qwen3-30B-A3B's layer."""

import argparse
import sys
import time
from statistics import median

import torch

import moekit
from comparison.cells import INPUT_FORMATS
from comparison.tables import as_markdown
from comparison.workload import Layer

SIZES = (128, 8, 2048, 768)
TOKENS = {"cuda": (1, 8, 64, 4096), "cpu": (1,)}
# Too few to fill the GPU's queue, so the host never waits within a round.
CALLS = 20
ROUNDS = 101
# More than the caches that one core reaches.
SWEPT_BYTES = 128 << 20


def host_us(layer: Layer, tokens: int, cold: bool) -> float:
    x, ids, weights = layer.batches(tokens, None)[0]
    if not x.is_cuda:
        # Here the host would multiply too.
        ids.fill_(-1)
    gate_up, down = layer.quantized or layer.plain
    input_format = INPUT_FORMATS[layer.format]
    swept = torch.zeros(SWEPT_BYTES if cold else 0, dtype=torch.uint8)
    calls = 1 if cold else CALLS
    rounds = []
    for _ in range(ROUNDS):
        swept += 1
        start = time.perf_counter()
        for _ in range(calls):
            moekit.fused_experts(x, gate_up, down, ids, weights, input_format=input_format)
        rounds.append(time.perf_counter() - start)
        if x.is_cuda:
            torch.cuda.synchronize()
    return 1e6 * median(rounds) / calls


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TOKENS, default="cuda", help="on the CPU, every id is -1")
    parser.add_argument("--cold", action="store_true", help="empty the host's caches before each call")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("host_time.py: PyTorch sees no GPU", file=sys.stderr)
        return 2
    counts = TOKENS[options.device]
    table = [["Tokens", *map(str, counts)]]
    for name in INPUT_FORMATS:
        layer = Layer(SIZES, name, torch.device(options.device))
        table.append([name, *(f"{host_us(layer, tokens, options.cold):.1f}" for tokens in counts)])
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"us for each call; {where}, PyTorch {torch.__version__}\n")
    print(as_markdown(table))
    return 0


if __name__ == "__main__":
    sys.exit(main())
