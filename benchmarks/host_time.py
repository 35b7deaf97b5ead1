#!/usr/bin/env python3
"""Times what an eager `fused_experts` call costs the host, on Qwen3-30B-A3B's layer and a GPU."""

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
TOKENS = (1, 8, 64, 4096)
# Too few to fill the GPU's queue, so the host never waits within a round.
CALLS = 20
ROUNDS = 11


def host_us(layer: Layer, tokens: int) -> float:
    x, ids, weights = layer.batches(tokens, None)[0]
    gate_up, down = layer.quantized or layer.plain
    input_format = INPUT_FORMATS[layer.format]
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            moekit.fused_experts(x, gate_up, down, ids, weights, input_format=input_format)
        rounds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return 1e6 * median(rounds) / CALLS


@torch.no_grad()
def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        print("host_time.py: PyTorch sees no GPU", file=sys.stderr)
        return 2
    table = [["Tokens", *map(str, TOKENS)]]
    for name in INPUT_FORMATS:
        layer = Layer(SIZES, name, torch.device("cuda"))
        table.append([name, *(f"{host_us(layer, tokens):.1f}" for tokens in TOKENS)])
    print(f"us for each call; {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(as_markdown(table))
    return 0


if __name__ == "__main__":
    sys.exit(main())
