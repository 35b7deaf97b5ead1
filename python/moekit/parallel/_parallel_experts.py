"""The module that takes the place of a `MoE`'s experts, and answers as they would."""

from typing import Any

from torch import Tensor

from moekit._moe import Experts
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._dispatch import Dispatch
from moekit.parallel._experts_shard import ExpertsShard
from moekit.parallel._layout import Layout
from moekit.parallel._ranks import Ranks


class ParallelExperts(ExpertsShard):
    def __init__(
        self, whole: Experts, layout: Layout, name: str, ranks: Ranks, exchange: AllGather | AllToAll
    ) -> None:
        super().__init__(whole, layout)
        self._dispatch = Dispatch(name, self.part, ranks, exchange)
        self._dispatch.attach(self)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        return self._dispatch.run(self, self.partial_sum, x, topk_ids, topk_weights, **options)

    def extra_repr(self) -> str:
        layout, exchange = self.layout, self._dispatch.exchange
        return f"{super().extra_repr()}, rank={layout.rank}, tp={layout.tp}, ep={layout.ep}, {exchange}"
