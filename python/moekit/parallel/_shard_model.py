"""Spreads the experts of a model's blocks over a process group."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import nn

from moekit._moe import MoE
from moekit._quantized_weight import QuantizedWeight
from moekit._storage import on_behalf_of
from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._cuts import plain_cuts
from moekit.parallel._layout import Layout
from moekit.parallel._parallel_experts import ParallelExperts
from moekit.parallel._placement import Placement
from moekit.parallel._ranks import Ranks

_BLOCK_SETTINGS = (
    "top_k", "routing", "renormalize", "scale", "groups", "kept_groups", "identity_ids", "weight_on_input",
    "batch_invariant",
)  # fmt: skip


def shard(
    model: nn.Module,
    exchange: AllGather | AllToAll,
    *,
    tp: int = 1,
    placement: Placement | Mapping[str, Placement] | None = None,
    group: dist.ProcessGroup | None = None,
) -> int:
    """Leaves this rank its part of the routed experts of each `MoE`, and returns the number of blocks.

    Every rank of the group calls it, with the same model. If it raises a ValueError, no block has changed.

    Args:
        model: A `MoE`, or a module that holds some. It may be on the meta device.
        exchange: How tokens reach their experts.
        tp: How many ranks split each expert. The experts are dealt to `group size / tp` such sets of ranks.
        placement: For every block, or by the name of each block's `experts`. By default `Placement.even`.
        group: By default all processes.
    """
    with on_behalf_of("shard"):
        ranks = Ranks(group)
        blocks = {
            f"{path}.experts".lstrip("."): block
            for path, block in model.named_modules()
            if isinstance(block, MoE)
        }
        # This comes first, so that every rank also finds the same fault in what follows.
        facts: dict[str, object] = {"tp": tp, "the exchange": exchange, "the placement": placement}
        if isinstance(placement, Mapping):
            facts["the placement"] = sorted(placement.items())
        for name, block in blocks.items():
            facts |= _facts(name.removesuffix("experts"), block)
        ranks.require_agreement(facts)

        if not blocks:
            raise ValueError(f"this {type(model).__name__} holds no moekit.MoE")
        if not isinstance(exchange, AllGather | AllToAll):
            raise ValueError(f"exchange must be an AllGather or an AllToAll, got {exchange!r}")
        if not isinstance(tp, int) or tp < 1 or ranks.size % tp:
            raise ValueError(f"tp must divide the group's {ranks.size} ranks, got {tp}")
        if isinstance(placement, Mapping) and placement.keys() != blocks.keys():
            raise ValueError(f"placement must have the keys {list(blocks)}, got {list(placement)}")
        layouts = {}
        for name, block in blocks.items():
            with on_behalf_of(name):
                own = placement[name] if isinstance(placement, Mapping) else placement
                layouts[name] = _layout(block, own, tp, ranks)
    for name, block in blocks.items():
        block.experts = ParallelExperts(block.experts, layouts[name], name, ranks, exchange)
    return len(blocks)


def _facts(prefix: str, block: MoE) -> dict[str, object]:
    if block.experts.is_shard:
        return {prefix + "experts": "a shard"}
    facts: dict[str, object] = {prefix + name: getattr(block, name) for name in _BLOCK_SETTINGS}
    for name, parameter in block.named_parameters():
        frozen = "" if parameter.requires_grad else ", frozen"
        facts[prefix + name] = f"{parameter.dtype} {list(parameter.shape)}{frozen}"
    for name, module in block.named_modules():
        if isinstance(module, QuantizedWeight):
            facts[prefix + name] = (
                module.shape[0],
                module._geometry,
                module._tensors.zero_points is not None,
            )
        elif name:
            facts[prefix + name] = f"{type(module).__name__}({module.extra_repr()})"
            facts |= {prefix + key: list(t.shape) for key, t in module.named_buffers(name, recurse=False)}
    facts[prefix + "selection_bias"] = block.selection_bias is not None
    return facts


def _layout(block: MoE, placement: Placement | None, tp: int, ranks: Ranks) -> Layout:
    if block.experts.is_shard:
        raise ValueError("these experts are sharded already")
    if block.batch_invariant:
        raise NotImplementedError("a sharded block cannot be batch-invariant")
    experts, _, _, inter = block.experts.sizes
    ep = ranks.size // tp
    if placement is None:
        placement = Placement.even(experts, ep)
    if not isinstance(placement, Placement):
        raise ValueError(f"placement must be a Placement, got a {type(placement).__name__}")
    if (placement.experts, len(placement.held)) != (experts, ep):
        raise ValueError(
            f"the placement must put {experts} experts on {ep} ranks, "
            f"got {placement.experts} on {len(placement.held)}"
        )
    layout = Layout(placement, inter, tp, ranks.rank)
    # Refuses what cannot be cut while every block is still whole.
    plain_cuts(block.experts, layout)
    return layout
