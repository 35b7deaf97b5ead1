"""Times a new process's first call on the GPU, and what comes before it. Run it once for each format."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Qwen3-30B-A3B's layer.
EXPERTS, TOP_K, HIDDEN, INTER = 128, 8, 2048, 768


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{step:<44}{(time.perf_counter() - start) * 1e3:9.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--format", default="bf16", help="bf16, or a format to quantise the weights to")
    options = parser.parse_args()

    with timed("import torch"):
        import torch
    with timed("import moekit"):
        import moekit

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    with timed("PyTorch starts CUDA and draws the tensors"):
        x, logits = random(options.tokens, HIDDEN), random(options.tokens, EXPERTS)
        plain = random(EXPERTS, 2 * INTER, HIDDEN), random(EXPERTS, HIDDEN, INTER)
        torch.cuda.synchronize()
    experts: tuple[Any, Any] = plain
    if options.format != "bf16":
        with timed("quantize"):
            experts = moekit.quantize(plain, options.format)
            torch.cuda.synchronize()
    for call in ("first", "second"):
        with timed(f"{call} route and fused_experts"):
            moekit.fused_experts(x, *experts, *moekit.route(logits, TOP_K))
            torch.cuda.synchronize()
    print(moekit.last_kernel())


if __name__ == "__main__":
    main()
