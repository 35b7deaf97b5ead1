"""Spreads the experts of a model's blocks over a process group."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from moekit._storage import on_behalf_of
from moekit._transformers.weights import forbid_saving
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._blocks import Block, blocks_of
from moekit.parallel._cuts import plain_cuts
from moekit.parallel._dispatch import dispatch_of
from moekit.parallel._layout import Layout
from moekit.parallel._placement import Placement
from moekit.parallel._ranks import Ranks


def shard(
    model: nn.Module,
    exchange: AllGather | AllToAll,
    *,
    tp: int = 1,
    placement: Placement | Mapping[str, Placement] | None = None,
    group: dist.ProcessGroup | None = None,
) -> int:
    """Leaves this rank its part of the routed experts of each MoE block, and returns the number of blocks.

    Every rank of the group calls it, with the same model. If it raises a ValueError, no block has changed.

    Args:
        model: A `MoE`, a module that holds some, or a transformers model, which is switched to moekit. It may
            be on the meta device.
        exchange: How tokens reach their experts.
        tp: How many ranks split each expert. The experts are dealt to `group size / tp` such sets of ranks.
        placement: For every block, or by the name of each block's `experts`. By default `Placement.even`.
        group: By default all processes.
    """
    with on_behalf_of("shard"):
        sharding = Sharding(Ranks(group), exchange, tp, placement)
        blocks = blocks_of(model)
        facts: dict[str, object] = {}
        for name, block in blocks.items():
            facts |= {name: "a shard"} if dispatch_of(block.experts) else block.facts(name)
        experts = {name: block.form.sizes[0] for name, block in blocks.items()}
        sharding.cut(model, blocks, sharding.placements(model, experts, facts))
    return len(blocks)


@dataclass(frozen=True)
class Sharding:
    """The arguments of `shard`."""

    ranks: Ranks
    exchange: AllGather | AllToAll
    tp: int
    placement: Placement | Mapping[str, Placement] | None

    def placements(
        self, model: nn.Module, experts: dict[str, int], facts: dict[str, object]
    ) -> dict[str, Placement]:
        """For blocks with these numbers of experts. The ranks must agree on the arguments and the `facts`."""
        ranks, tp, placement = self.ranks, self.tp, self.placement
        # This comes first, so that every rank also finds the same fault in what follows.
        ordered = sorted(placement.items()) if isinstance(placement, Mapping) else placement
        ranks.require_agreement({"tp": tp, "the exchange": self.exchange, "the placement": ordered, **facts})
        if not experts:
            raise ValueError(
                f"this {type(model).__name__} holds no moekit.MoE, and no experts of transformers"
            )
        if not isinstance(self.exchange, AllGather | AllToAll):
            raise ValueError(f"exchange must be an AllGather or an AllToAll, got {self.exchange!r}")
        if not isinstance(tp, int) or tp < 1 or ranks.size % tp:
            raise ValueError(f"tp must divide the group's {ranks.size} ranks, got {tp}")
        if "a shard" in facts.values():
            raise ValueError("these experts are sharded already")
        if isinstance(placement, Mapping) and placement.keys() != experts.keys():
            raise ValueError(f"placement must have the keys {list(experts)}, got {list(placement)}")
        placements = {}
        for name, count in experts.items():
            with on_behalf_of(name):
                own = placement[name] if isinstance(placement, Mapping) else placement
                placements[name] = _checked(own, count, ranks.size // tp)
        return placements

    def cut(self, model: nn.Module, blocks: dict[str, Block], placements: dict[str, Placement]) -> None:
        layouts = {}
        for name, block in blocks.items():
            with on_behalf_of(name):
                if block.batch_invariant:
                    raise NotImplementedError("a sharded block cannot be batch-invariant")
                layouts[name] = Layout(placements[name], block.form.sizes[3], self.tp, self.ranks.rank)
                # Refuses what cannot be cut while every block is still whole.
                plain_cuts(block.experts, block.form, layouts[name])
        for name, block in blocks.items():
            block.cut(name, layouts[name], self.ranks, self.exchange)
        forbid_saving(model, "load what gather_parameters gives into an unsharded model, and save that")


def _checked(placement: Placement | None, experts: int, ep: int) -> Placement:
    if placement is None:
        return Placement.even(experts, ep)
    if not isinstance(placement, Placement):
        raise ValueError(f"placement must be a Placement, got a {type(placement).__name__}")
    if (placement.experts, len(placement.held)) != (experts, ep):
        raise ValueError(
            f"the placement must put {experts} experts on {ep} ranks, "
            f"got {placement.experts} on {len(placement.held)}"
        )
    return placement
