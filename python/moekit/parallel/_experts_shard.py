"""The experts of a `MoE` that one rank holds, and its term of the layer's sum."""

from typing import Any

import torch
from torch import Tensor, nn

from moekit._lora.factors import SLOTS, Factors
from moekit._moe import Experts
from moekit.parallel._cuts import Form
from moekit.parallel._layout import Layout
from moekit.parallel._part import Part


class ExpertsShard(Experts):
    """Copies its part of `whole`, and keeps no reference to the rest."""

    def __init__(self, whole: Experts, layout: Layout) -> None:
        nn.Module.__init__(self)
        _, rows, hidden, inter = whole.sizes
        self.activation = whole.activation
        self.sizes = (len(layout.held), rows // inter * len(layout.inter), hidden, len(layout.inter))
        self.layout = layout
        self.b_gate_up = self.b_down = self.quantized = None
        for slot in SLOTS:
            if (factors := getattr(whole, slot, None)) is not None:
                self.add_module(slot, Factors(factors.lora_a, factors.lora_b, factors.scale))
        self.part = Part(whole, Form(whole.sizes), layout, self)
        self.train(whole.training)

    @property
    def num_experts(self) -> int:
        return self.layout.placement.experts

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws every expert and keeps its own part, so ranks with one seed hold parts of one layer."""
        place_of = {expert: place for place, expert in enumerate(self.layout.held)}
        for name, parameter in self.named_parameters(recurse=False):
            cut = self.part.cuts[name]
            bound = (self.layout.whole_inter if name.endswith("down") else self.sizes[2]) ** -0.5
            drawn = parameter.new_empty((1, *cut.shape[1:]))
            for expert in range(self.num_experts):
                drawn.uniform_(-bound, bound)
                if expert in place_of:
                    parameter[place_of[expert]] = cut.take(drawn, [0])[0]

    def partial_sum(self, x: Tensor, seats: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        return self.part.term(super().forward, x, seats, topk_weights, **options)
