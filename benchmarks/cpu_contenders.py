"""The engines that cpu_peers.py times, each holding the same layer's weights in a form of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import moekit
from ggml_experts import BLOCK, Ggml, GgmlExperts

TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# llama.cpp's types that hold the same values in the same number of bits.
GGML_TYPES = {"mxfp4": "MXFP4", "int4_g32": "Q4_0"}
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes x, ids and routing weights, and returns the call that is timed.
Prepare = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inter: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inter

    def draw_batch(self, tokens: int) -> tuple[Tensor, Tensor]:
        """x and the routing weights."""
        x, logits = torch.randn(tokens, self.hidden), torch.randn(tokens, self.top_k)
        return x.bfloat16(), logits.softmax(-1).bfloat16()


@dataclass
class Contender:
    engine: str
    prepare: Prepare
    weight_bytes: int
    # The values that the first top_k experts' weights stand for, in fp32. Too large to keep for each format.
    values: Callable[[], list[Tensor]]
    # llama.cpp on the same values.
    rival: str | None = None


def random_weights(experts: int, outputs: int, inputs: int) -> Tensor:
    weights = torch.empty(experts, outputs, inputs, dtype=torch.bfloat16)

    def draw(expert: int) -> None:
        generator = torch.Generator().manual_seed(expert * inputs + 1)
        weights[expert] = torch.empty(outputs, inputs).normal_(std=inputs**-0.5, generator=generator)

    # One generator would take seconds.
    with ThreadPoolExecutor(
        torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        list(pool.map(draw, range(experts)))
    return weights


def in_type(dtype: torch.dtype, experts: Experts) -> Prepare:
    return lambda x, ids, weights: partial(experts, x.to(dtype), ids, weights.to(dtype))


def plain_values(shape: Shape, parts: list[Tensor]) -> list[Tensor]:
    return [part[: shape.top_k].float() for part in parts]


def transformers_contenders(shape: Shape, parts: list[Tensor]) -> dict[str, Contender]:
    # Importing it takes longer than timing the others.
    import transformers
    from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    print(f"transformers {transformers.__version__}")
    sizes = {"num_experts": shape.experts, "hidden_size": shape.hidden, "moe_intermediate_size": shape.inter}
    contenders = {}
    for name, dtype in TYPES.items():
        stored = [nn.Parameter(part.to(dtype), requires_grad=False) for part in parts]
        for implementation in IMPLEMENTATIONS:
            config = Qwen3MoeConfig.from_dict(dict(sizes))
            config._experts_implementation = implementation
            with torch.device("meta"):
                experts: nn.Module = Qwen3MoeExperts(config)
            experts.gate_up_proj, experts.down_proj = stored
            contenders[f"{implementation} {name}"] = Contender(
                "transformers",
                in_type(dtype, experts),
                sum(part.nbytes for part in stored),
                partial(plain_values, shape, parts),
            )
    return contenders


def format_contenders(
    format: str, shape: Shape, parts: list[Tensor], ggml: Ggml | None
) -> dict[str, Contender]:
    """moekit in this format, and llama.cpp if it has the same."""
    transposed = format == "transposed"
    plain = format == "bf16" or transposed
    name, _, group = format.partition("_g")
    quantize = partial(moekit.quantize, format=name, group_size=int(group) if group else None)
    stored: list[Any]
    if plain:
        stored = [part.mT.contiguous() if transposed else part for part in parts]
    else:
        stored = [quantize(part) for part in parts]

    def values() -> list[Tensor]:
        if plain:
            return plain_values(shape, parts)
        return [quantize(part[: shape.top_k]).dequantize(torch.float32) for part in parts]

    def experts(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moekit.fused_experts(x, stored[0], stored[1], ids, weights, transposed=transposed)

    # A shape that moekit refuses fails here, before anything is timed.
    x, weights = shape.draw_batch(1)
    experts(x, torch.arange(shape.top_k)[None], weights)
    ours = Contender("moekit", in_type(torch.bfloat16, experts), sum(part.nbytes for part in stored), values)
    contenders = {f"moekit {format}": ours}
    if ggml is None or format not in GGML_TYPES:
        return contenders
    if shape.hidden % BLOCK or shape.inter % BLOCK:
        print(f"llama.cpp's {GGML_TYPES[format]} is left out: hidden and inter must be multiples of {BLOCK}")
        return contenders
    ours.rival = f"llama.cpp {GGML_TYPES[format]}"
    rival = GgmlExperts(ggml, GGML_TYPES[format], *stored)
    return contenders | {ours.rival: Contender("llama.cpp", rival.prepare, rival.nbytes, values)}
