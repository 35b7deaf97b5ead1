"""A layer's quantised weights as a module."""

from typing import Any

from torch import Tensor, nn

from moekit import _core
from moekit._experts import fused_experts
from moekit._input_transform import InputTransform
from moekit._quantize import QuantizedGateUp
from moekit._quantized_weight import QuantizedWeight


class QuantizedExperts(nn.Module):
    """`fused_experts`, with the arguments that belong to the weights bound."""

    def __init__(
        self,
        w_gate_up: QuantizedGateUp,
        w_down: QuantizedWeight,
        input_format: str = "plain",
        gate_up_input: InputTransform | None = None,
        down_input: InputTransform | None = None,
    ) -> None:
        super().__init__()
        weights = (*w_gate_up, w_down) if isinstance(w_gate_up, tuple) else (w_gate_up, w_down)
        if not all(isinstance(weight, QuantizedWeight) for weight in weights):
            raise ValueError("each weight must be a QuantizedWeight, as quantize returns them")
        check_input_format(w_down.format, input_format)
        # Without `gate`, `up` is all of `w_gate_up`.
        self.gate = weights[0] if len(weights) == 3 else None
        self.up = weights[-2]
        self.down = w_down
        self.input_format = input_format
        self.gate_up_input = gate_up_input
        self.down_input = down_input

    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, activation: str, **options: Any
    ) -> Tensor:
        return fused_experts(
            x,
            self.up if self.gate is None else (self.gate, self.up),
            self.down,
            topk_ids,
            topk_weights,
            activation,
            input_format=self.input_format,
            gate_up_input=self.gate_up_input,
            down_input=self.down_input,
            **options,
        )

    def extra_repr(self) -> str:
        return f"input_format={self.input_format}"


def check_input_format(format: str, input_format: str) -> None:
    allowed = _core.input_formats(format)
    if input_format not in allowed:
        raise ValueError(f"input_format must be one of {', '.join(allowed)} for {format}, got {input_format}")
