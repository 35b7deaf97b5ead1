"""Runs a layer's experts on the ranks that hold them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moekit._tensors import flatten_tokens
from moekit._transformers.weights import DISPATCH
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._call import Call, pack_slots, unpack_slots
from moekit.parallel._part import Part
from moekit.parallel._ranks import Ranks


@dataclass(frozen=True)
class Dispatch:
    name: str
    part: Part
    ranks: Ranks
    exchange: AllGather | AllToAll

    def attach(self, module: nn.Module) -> None:
        module.__dict__[DISPATCH] = self

    def run(
        self,
        module: nn.Module,
        own_term: Callable[..., Tensor],
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        **options: Any,
    ) -> Tensor:
        """What the whole layer would answer. `own_term` takes tokens, seats, weights and the options."""
        if options.pop("batch_invariant", False):
            raise NotImplementedError("MoE: a sharded block cannot be batch-invariant")
        identity_ids = options.pop("identity_ids", None)
        shape, layout = x.shape, self.part.layout
        x = flatten_tokens("MoE", "x", x, shape[:-1])
        ids = flatten_tokens("MoE", "topk_ids", topk_ids, shape[:-1])
        weights = flatten_tokens("MoE", "topk_weights", topk_weights, shape[:-1])

        def partial_sum(rows: Tensor, slots: Tensor) -> Tensor:
            return own_term(rows, *unpack_slots(slots), **options)

        slots = pack_slots(layout.seats_of(ids), weights)
        y = self.exchange._run(Call(x, slots, layout, self.ranks, partial_sum, self._facts(module, x, slots)))
        if identity_ids is not None:
            # These slots need no weights, so the token's own rank serves them.
            is_identity = (ids >= identity_ids.start) & (ids < identity_ids.stop)
            share = torch.where(is_identity, weights, 0).sum(1, keepdim=True)
            y = (y + share * x).to(y.dtype)
        return y.view(shape)

    def _facts(self, module: nn.Module, x: Tensor, slots: Tensor) -> dict[str, object]:
        recording = torch.is_grad_enabled()
        quantized = getattr(module, "quantized", None)
        return {
            "the layer to run": self.name,
            "the exchange": self.exchange,
            "the experts' format": quantized and quantized.down.format,
            "the type of x": x.dtype,
            "the width of x": x.shape[1],
            "top_k": slots.shape[1] // 2,
            "whether x needs a gradient": recording and x.requires_grad,
            "whether the routing needs a gradient": slots.requires_grad,
            "whether the experts need gradients": recording
            and any(parameter.requires_grad for parameter in module.parameters()),
        }


def dispatch_of(module: nn.Module) -> Dispatch | None:
    """None unless the module is a rank's part of some experts."""
    return module.__dict__.get(DISPATCH)
