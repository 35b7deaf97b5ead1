"""Finds the scales of the static input formats, by watching a model run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit._input_transform import InputTransform
from moekit._transformers.activation import activate
from moekit._transformers.weights import first_name, is_interleaved, plain_weights

# The largest value of each, for a scale of 1.
STATIC_RANGES = {"fp8_static": 448.0, "nvfp4": 448.0 * 6}


class Observer:
    """The largest magnitudes that one layer's two GEMMs have been given."""

    def __init__(self, module: Any, transposed: bool) -> None:
        self._module = module
        self._transposed = transposed
        self.largest: Tensor | None = None

    def __call__(self, x: Tensor, ids: Tensor, input_weights: Tensor | None) -> None:
        module = self._module
        first, down = plain_weights(module)
        for expert in ids[(ids >= 0) & (ids < len(down))].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            matrix = (
                torch.cat([half[expert] for half in first]) if isinstance(first, tuple) else first[expert]
            )
            sums = x[tokens] @ (matrix if self._transposed else matrix.mT)
            if input_weights is not None:
                sums *= input_weights[tokens, slots, None]
            if getattr(module, "has_bias", False):
                sums += getattr(module, f"{first_name(module)}_bias")[expert]
            gate = up = sums
            if getattr(module, "has_gate", True):
                gate, up = (sums[:, 0::2], sums[:, 1::2]) if is_interleaved(module) else sums.chunk(2, 1)
            inner = activate(module, gate.flatten(), up.flatten())
            seen = torch.stack((x[tokens].abs().max().float(), inner.abs().max().float()))
            self.largest = seen if self.largest is None else self.largest.maximum(seen)

    def transforms(self, input_format: str) -> list[InputTransform]:
        if self.largest is None:
            raise ValueError("calibrate gave it no token")
        return [InputTransform(scale=largest / STATIC_RANGES[input_format]) for largest in self.largest]


def observe(observers: dict[Any, Observer], calibrate: Callable[[], object]) -> None:
    try:
        for module, observer in observers.items():
            module._moekit_observer = observer
        with torch.no_grad():
            calibrate()
    finally:
        for module in observers:
            del module._moekit_observer
