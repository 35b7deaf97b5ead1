"""The random weights and tokens that every engine is given."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moekit


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


Call = Callable[[Batch], Tensor]


def expert_chances(experts: int, zipf: float | None, **random: Any) -> Tensor:
    """Equal, or by Zipf's law over a random order of the experts. `random` goes to torch.randperm."""
    return torch.pow(torch.randperm(experts, **random) + 1.0, -(zipf or 0))


class Layer:
    """SwiGLU experts without biases, in bf16, with the gate's rows first."""

    def __init__(self, sizes: tuple[int, ...], format: str, device: torch.device) -> None:
        self.experts, self.top_k, self.hidden, self.inter = sizes
        self.format = format
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._drawn = [self._matrices(2 * self.inter, self.hidden), self._matrices(self.hidden, self.inter)]
        self.quantized = []
        if format != "bf16":
            self.quantized = [moekit.quantize(self._drawn.pop(0), format) for _ in range(2)]

    @cached_property
    def plain(self) -> list[Tensor]:
        """The two weights in bf16. If they are quantised, the values that they stand for."""
        return self._drawn or [weight.dequantize(torch.bfloat16) for weight in self.quantized]

    @cached_property
    def fp8(self) -> list[tuple[Tensor, Tensor]]:
        """The values of the two weights, and their scales."""
        states = [weight.state_dict() for weight in self.quantized]
        return [(state["values"], state["scales"]) for state in states]

    def batches(self, tokens: int, zipf: float | None) -> list[Batch]:
        """The calls of one replay. Their routings differ, which keeps the weights cold."""
        random: dict[str, Any] = {"generator": self._generator, "device": self.device}
        x = torch.empty(tokens, self.hidden, dtype=torch.bfloat16, device=self.device)
        x.normal_(generator=self._generator)
        chances = expert_chances(self.experts, zipf, **random).expand(tokens, -1)
        return [
            Batch(
                x,
                torch.multinomial(chances, self.top_k, generator=self._generator).int(),
                torch.randn(tokens, self.top_k, **random).softmax(1),
            )
            for _ in range(16 if tokens < 64 else 4 if tokens <= 512 else 1)
        ]

    def work(self, batches: list[Batch]) -> dict[str, float]:
        """The mean FLOPs and bytes of a call, which count only the experts that it touches."""
        x = batches[0].x
        touched = sum(len(batch.ids.unique()) for batch in batches) / len(batches)
        weight_bytes = sum(weight.nbytes for weight in self._drawn) + sum(q.nbytes for q in self.quantized)
        return {
            "flops": 6 * len(x) * self.top_k * self.hidden * self.inter,
            "bytes": touched / self.experts * weight_bytes + 2 * x.nbytes,
        }

    def _matrices(self, outputs: int, inputs: int) -> Tensor:
        matrices = torch.empty(self.experts, outputs, inputs, dtype=torch.bfloat16, device=self.device)
        return matrices.normal_(std=inputs**-0.5, generator=self._generator)
