"""The module that takes the place of a block's experts, and answers as they would."""

from typing import Any

import torch
from torch import Tensor

from moekit._moe import Experts
from moekit._tensors import flatten_tokens
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._call import Call, pack_slots, unpack_slots
from moekit.parallel._experts_shard import ExpertsShard
from moekit.parallel._layout import Layout
from moekit.parallel._ranks import Ranks


class ParallelExperts(ExpertsShard):
    def __init__(
        self, whole: Experts, layout: Layout, name: str, ranks: Ranks, exchange: AllGather | AllToAll
    ) -> None:
        super().__init__(whole, layout)
        self.name = name
        self.ranks = ranks
        self.exchange = exchange

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        if options.pop("batch_invariant", False):
            raise NotImplementedError("MoE: a sharded block cannot be batch-invariant")
        identity_ids = options.pop("identity_ids", None)
        shape = x.shape
        x = flatten_tokens("MoE", "x", x, shape[:-1])
        ids = flatten_tokens("MoE", "topk_ids", topk_ids, shape[:-1])
        weights = flatten_tokens("MoE", "topk_weights", topk_weights, shape[:-1])

        def partial_sum(rows: Tensor, slots: Tensor) -> Tensor:
            return self.partial_sum(rows, *unpack_slots(slots), **options)

        slots = pack_slots(self.layout.seats_of(ids), weights)
        y = self.exchange._run(Call(x, slots, self.layout, self.ranks, partial_sum, self._facts(x, slots)))
        if identity_ids is not None:
            # These slots need no weights, so the token's own rank serves them.
            is_identity = (ids >= identity_ids.start) & (ids < identity_ids.stop)
            share = torch.where(is_identity, weights, 0).sum(1, keepdim=True)
            y = (y + share * x).to(y.dtype)
        return y.view(shape)

    def _facts(self, x: Tensor, slots: Tensor) -> dict[str, object]:
        recording = torch.is_grad_enabled()
        return {
            "the layer to run": self.name,
            "the exchange": self.exchange,
            "the experts' format": self.quantized and self.quantized.down.format,
            "the type of x": x.dtype,
            "the width of x": x.shape[1],
            "top_k": slots.shape[1] // 2,
            "whether x needs a gradient": recording and x.requires_grad,
            "whether the routing needs a gradient": slots.requires_grad,
            "whether the experts need gradients": recording
            and any(parameter.requires_grad for parameter in self.parameters()),
        }

    def extra_repr(self) -> str:
        layout = self.layout
        return f"{super().extra_repr()}, rank={layout.rank}, tp={layout.tp}, ep={layout.ep}, {self.exchange}"
