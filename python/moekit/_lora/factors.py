"""The parameters of one adapter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moekit._training import Lora

# The names under which an experts module holds its adapters, which are also `fused_experts`' keywords.
SLOTS = ("gate_up_lora", "down_lora")


class Factors(nn.Module):
    """`lora_a` is `[..., rank, in]` and `lora_b` `[..., out, rank]`, with or without experts first."""

    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.lora_a = nn.Parameter(a)
        self.lora_b = nn.Parameter(b)
        self.scale = scale

    @property
    def rank(self) -> int:
        return self.lora_b.shape[-1]

    def reset_parameters(self) -> None:
        """As PEFT starts an adapter, which then changes nothing."""
        bound = self.lora_a.shape[-1] ** -0.5
        nn.init.uniform_(self.lora_a, -bound, bound)
        nn.init.zeros_(self.lora_b)

    def forward(self, x: Tensor) -> Tensor:
        """A linear layer's extra term."""
        return linear(linear(x.to(self.lora_a.dtype), self.lora_a) * self.scale, self.lora_b)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}"


def add_lora_options(experts: nn.Module, options: dict[str, Any]) -> None:
    """Gives `fused_experts` the module's adapters, if it has any."""
    for slot in SLOTS:
        factors: Any = experts._modules.get(slot)
        if factors is not None:
            options[slot] = Lora(factors.lora_a, factors.lora_b, factors.scale)


def add_linear_term(layer: Any, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    """A forward hook, so that the layer keeps its class and its parameters' names."""
    return torch.add(y, layer.lora(inputs[0])).to(y.dtype)
