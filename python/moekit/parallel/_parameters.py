"""Collectives over the parameters of a sharded model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from moekit._storage import on_behalf_of
from moekit.parallel._cuts import Cut
from moekit.parallel._dispatch import dispatch_of
from moekit.parallel._layout import Layout
from moekit.parallel._ranks import Ranks

# Small gradients share a collective, whose cost would otherwise be all latency.
_BUCKET_VALUES = 2**23


class _Part(NamedTuple):
    cut: Cut
    layout: Layout


@torch.no_grad()
def reduce_gradients(model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Sums each gradient over the ranks that hold a copy of its parameter, in fp32 or bf16.

    Every rank calls it once before each optimiser step. The gradients are then those of the sum of the ranks'
    losses.
    """
    with on_behalf_of("reduce_gradients"):
        ranks, parts = _sharded_parameters(model)
        parameters = dict(model.named_parameters())
        shapes = {name: parts[p].cut.shape if p in parts else p.shape for name, p in parameters.items()}
        device = next((parameter.device for parameter in parameters.values()), None)
        if device is None:
            return
        # The lists below must have one length on every rank before they can be exchanged.
        ranks.share_counts(torch.empty(0, dtype=torch.int64, device=device), {"dtype": dtype, **shapes})
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype must be fp32 or bf16, got {dtype}")
    present = [int(parameter.grad is not None) for parameter in parameters.values()]
    holders = ranks.all_reduce(torch.tensor(present, device=device)).tolist()
    bucket: list[Tensor] = []
    for parameter, anywhere in zip(parameters.values(), holders, strict=True):
        if not anywhere:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter in parts:
            _sum_copies(parameter.grad, parts[parameter], ranks, dtype)
            continue
        bucket.append(parameter.grad)
        if sum(gradient.numel() for gradient in bucket) >= _BUCKET_VALUES:
            _sum_together(bucket, ranks, dtype)
            bucket = []
    if bucket:
        _sum_together(bucket, ranks, dtype)


@torch.no_grad()
def gather_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the unsharded model's parameters, by name, on the CPU. Every rank calls it, and gets them."""
    with on_behalf_of("gather_parameters"):
        ranks, parts = _sharded_parameters(model)
        ranks.require_agreement({"the parameters": [name for name, _ in model.named_parameters()]})
    return {
        name: _whole(parameter, parts[parameter], ranks).cpu()
        if parameter in parts
        else parameter.to("cpu", copy=True).detach()
        for name, parameter in model.named_parameters()
    }


def _sharded_parameters(model: nn.Module) -> tuple[Ranks, dict[Tensor, _Part]]:
    shards = {module: dispatch for module in model.modules() if (dispatch := dispatch_of(module))}
    if not shards:
        raise ValueError(f"this {type(model).__name__} has no sharded experts")
    ranks, *others = (dispatch.ranks for dispatch in shards.values())
    if any(other.group is not ranks.group for other in others):
        raise ValueError("the blocks are sharded over different groups; pass those of one group at a time")
    return ranks, {
        parameter: _Part(dispatch.part.cuts[name], dispatch.part.layout)
        for module, dispatch in shards.items()
        for name, parameter in module.named_parameters()
        if name in dispatch.part.cuts
    }


def _sum_together(gradients: list[Tensor], ranks: Ranks, dtype: torch.dtype) -> None:
    sums = ranks.all_reduce(torch.cat([gradient.flatten().to(dtype) for gradient in gradients]))
    for gradient, total in zip(gradients, sums.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view(gradient.shape))


def _sum_copies(gradient: Tensor, part: _Part, ranks: Ranks, dtype: torch.dtype) -> None:
    """Only the experts with several copies travel. Each has a row, to which the other ranks add zeros."""
    cut, layout = part
    on_each_tp_rank = layout.tp > 1 and not cut.runs
    copied = [expert for expert, count in enumerate(layout.placement.copies) if count > 1 or on_each_tp_rank]
    if not copied:
        return
    row_of = {expert: row for row, expert in enumerate(copied)}
    own = [index for index, expert in enumerate(layout.held) if expert in row_of]
    rows = [row_of[layout.held[index]] for index in own]
    sums = gradient.new_zeros((len(copied), *cut.shape[1:]), dtype=dtype)
    if own:
        cut.put(sums, rows, gradient[own])
    ranks.all_reduce(sums)
    if own:
        gradient[own] = cut.take(sums, rows).to(gradient.dtype)


def _whole(parameter: Tensor, part: _Part, ranks: Ranks) -> Tensor:
    """Each value comes from the first rank that holds it, and the others add zeros."""
    cut, layout = part
    earlier = {expert for ids in layout.placement.held[: layout.ep_rank] for expert in ids}
    own = [index for index, expert in enumerate(layout.held) if expert not in earlier]
    whole = parameter.new_zeros(cut.shape)
    if own and (cut.runs or layout.tp_rank == 0):
        cut.put(whole, [layout.held[index] for index in own], parameter[own])
    return ranks.all_reduce(whole)
