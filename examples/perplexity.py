"""Prints a table of a trained MoE's perplexity with its experts in each quantised format.

    python examples/perplexity.py TEXT_FILE [--model MODEL] [--tokens N] [--device cuda]

The default model is a download of 2.7 GB, and this takes about 8 GB of memory.
"""

import argparse
import copy
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

WINDOW = 512
CALIBRATION_TOKENS = 128
STATIC_INPUT_FORMATS = ("fp8_static", "nvfp4")

# A format, its options, and the input formats to try. A static one comes first, as it is set with the format.
CASES: list[tuple[str, dict[str, Any], list[str]]] = [
    ("fp8", {}, ["plain", "fp8_block"]),
    ("fp8_tensor", {}, ["fp8_static"]),
    ("fp8_channel", {}, ["fp8_token"]),
    ("mxfp8", {}, ["mxfp8"]),
    ("int8", {}, ["plain"]),
    ("nvfp4", {}, ["nvfp4", "plain"]),
    ("mxfp4", {}, ["plain", "mxfp8", "mxfp4"]),
    ("int4", {}, ["plain", "fp8_token"]),
    ("int4", {"zero_points": True}, ["plain"]),
]


def read_tokens(path: Path, model: str) -> Tensor:
    paragraphs = re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig"))
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"])


def bits_per_weight(model: Any) -> float:
    weights = [module for module in model.modules() if isinstance(module, moekit.QuantizedWeight)]
    return 8 * sum(weight.nbytes for weight in weights) / sum(weight.shape.numel() for weight in weights)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Measures perplexity in each quantised format.")
    parser.add_argument("text", type=Path, help="a file of prose, in UTF-8")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=1024, help=f"a multiple of {WINDOW}")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.tokens < WINDOW or options.tokens % WINDOW:
        parser.error(f"--tokens must be a multiple of {WINDOW}, got {options.tokens}")
    try:
        tokens = read_tokens(options.text, options.model).to(options.device)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    needed = options.tokens + CALIBRATION_TOKENS
    if len(tokens) < needed:
        parser.error(f"{options.text} has {len(tokens)} tokens, and this needs {needed}")
    windows, calibration = tokens[: options.tokens].view(-1, WINDOW), tokens[None, options.tokens : needed]

    def predictions(model: Any) -> Tensor:
        logits: Tensor = model(windows, use_cache=False).logits
        return logits[:, :-1].flatten(0, 1).log_softmax(-1)

    def report(weights: str, inputs: str, bits: str, ours: Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(ours, windows[:, 1:].flatten()).exp()
        divergence = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
        print(f"| {weights} | {inputs} | {bits} | {perplexity:.2f} | {divergence:.4f} |", flush=True)

    original: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    moekit.patch(original.to(options.device))
    exact = predictions(original)
    print("| Weights | Inputs | Bits a weight | Perplexity | KL divergence |\n|---|---|---|---|---|")
    report("as trained", "`plain`", "", exact)
    for format, settings, input_formats in CASES:
        # The copy shares the original's tensors, which `patch` only lets go of.
        model = copy.deepcopy(original, {id(tensor): tensor for tensor in original.parameters()})
        first = input_formats[0]
        calibrate = partial(model, calibration) if first in STATIC_INPUT_FORMATS else None
        moekit.patch(model, format, input_format=first, calibrate=calibrate, **settings)
        name = f"`{format}`" + (", zero points" if settings else "")
        for input_format in input_formats:
            moekit.patch(model, input_format=input_format)
            report(name, f"`{input_format}`", f"{bits_per_weight(model):.2f}", predictions(model))


if __name__ == "__main__":
    main()
