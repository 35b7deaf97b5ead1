#!/usr/bin/env python3
"""Times a transformers model of Qwen3-30B-A3B's shape, with random weights, on each experts implementation.

The whole model takes 61 GB of the device's memory.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import moekit
from comparison.tables import as_markdown

CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
IMPLEMENTATIONS = ("moekit", "grouped_mm", "batched_mm")
# batched_mm copies an expert's weights, 9.4 MB, for every slot.
MOST_BATCHED_TOKENS = 64
CONTEXT = 128
WARM_UP_STEPS = 2
# For the median token's logits against grouped_mm's. Each layer's roundings may differ by the 1e-2 that bf16
# is allowed, and the differences of 48 layers add up as a random walk does.
ERROR_LIMIT = 1e-2 * 48**0.5


def make_model(config: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3MoeConfig.from_dict(config), dtype=torch.bfloat16
        )
    # With small embeddings, attention would make all tokens alike, and they would take the same few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model.eval()


def random_ids(model: Any, sequences: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (sequences, length), generator=generator).to(model.device)


def seconds_each(step: Callable[[], object], steps: int, device: torch.device) -> float:
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[WARM_UP_STEPS:])


def prefill_rate(model: Any, implementation: str, tokens: int, steps: int) -> float:
    model.set_experts_implementation(implementation)
    ids = random_ids(model, 1, tokens)
    return tokens / seconds_each(lambda: model(ids, logits_to_keep=1), steps, model.device)


def decode_rate(model: Any, implementation: str, sequences: int, steps: int, graph: bool) -> float:
    """Greedy decoding on a static cache, after a prompt of CONTEXT tokens."""
    length = CONTEXT + 1 + WARM_UP_STEPS + steps
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    model.set_experts_implementation("grouped_mm")
    ids = model(random_ids(model, sequences, CONTEXT), past_key_values=cache, logits_to_keep=1).logits.argmax(
        -1
    )
    model.set_experts_implementation(implementation)
    position = torch.full_like(ids, CONTEXT)
    places = torch.arange(length, device=model.device)

    # All that changes between steps is on the device, so that a graph can replay them.
    def step() -> None:
        mask = (places <= position)[:, None, None]
        logits = model(ids, position_ids=position, attention_mask=mask, past_key_values=cache).logits
        ids.copy_(logits.argmax(-1))
        position.add_(1)

    step()
    if not graph:
        return sequences / seconds_each(step, steps, model.device)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        step()
    return sequences / seconds_each(captured.replay, steps, model.device)


def logits_error(model: Any) -> float:
    ids = random_ids(model, 1, CONTEXT)
    logits = []
    for implementation in ("moekit", "grouped_mm"):
        model.set_experts_implementation(implementation)
        logits.append(model(ids).logits[0].float())
    ours, theirs = logits
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median())


def table_row(label: str, tokens: int, rate_of: Callable[[str], float]) -> list[str]:
    names = [name for name in IMPLEMENTATIONS if name != "batched_mm" or tokens <= MOST_BATCHED_TOKENS]
    rates = {name: rate_of(name) for name in names}
    speed = rates["moekit"] / max(rates[name] for name in names if name != "moekit")
    row = [
        label,
        *(f"{rates[name]:,.1f}" if name in rates else "-" for name in IMPLEMENTATIONS),
        f"{speed:.2f}x",
    ]
    print(*row, sep="  ", file=sys.stderr, flush=True)
    return row


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--prefill", type=positive, nargs="+", default=[512, 4096, 16384], help="the prompts' lengths")
    option("--decode", type=positive, nargs="+", default=[1, 32], help="the numbers of sequences")
    option("--steps", type=positive, default=9, help="timed for each figure (default: 9)")
    option("--layers", type=positive, default=48, help="(default: 48)")
    return parser.parse_args()


@torch.no_grad()
def main() -> int:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        model = make_model(CONFIG | {"num_hidden_layers": arguments.layers}, device)
    except torch.OutOfMemoryError:
        print(
            f"whole_model.py: {arguments.layers} layers do not fit the GPU; lower --layers", file=sys.stderr
        )
        return 2
    error = logits_error(model)
    kernel = moekit.last_kernel()

    table = [["Tokens a second", *IMPLEMENTATIONS, "Speed"]]
    for tokens in arguments.prefill:
        rate = partial(prefill_rate, model, tokens=tokens, steps=arguments.steps)
        table.append(table_row(f"Prefill of {tokens:,}", tokens, rate))
    for graph in (False, True) if device.type == "cuda" else (False,):
        for sequences in arguments.decode:
            rate = partial(decode_rate, model, sequences=sequences, steps=arguments.steps, graph=graph)
            table.append(
                table_row(f"Decode of {sequences}, {'CUDA graph' if graph else 'eager'}", sequences, rate)
            )
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{arguments.layers} layers; {name}, {versions}\n")
    print(as_markdown(table))
    print(f"\nWith {kernel}, the median token's logits lie {error:.2g} from those with grouped_mm.")
    return 0 if error <= ERROR_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
