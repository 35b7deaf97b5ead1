"""Generates text from a trained MoE with transformers' experts and with moekit's, and compares the two.

    python examples/generate_text.py [MODEL] [--prompt TEXT] [--device cuda]

The default model is a download of 2.7 GB, and takes twice that in memory.
"""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit


def main() -> int:
    parser = argparse.ArgumentParser(description="Compares greedy text with and without moekit's experts.")
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
        options.device
    )
    # In 16 bits, any change in the order of a sum can tip a near tie between two words.
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)

    def generate(implementation: str) -> list[int]:
        model.set_experts_implementation(implementation)
        output = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        tokens: list[int] = output[0, prompt["input_ids"].shape[1] :].tolist()
        print(f"{implementation}: {len(tokens)} tokens")
        print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")
        return tokens

    original, ours = generate("eager"), generate("moekit")
    if moekit.last_kernel() is None:
        print("moekit did not run: this model has no experts, or needs moekit.patch(model).")
        return 1
    print(
        f"The texts {'match' if ours == original else 'differ'}. The last kernel was {moekit.last_kernel()}."
    )
    return 0 if ours == original else 1


if __name__ == "__main__":
    sys.exit(main())
