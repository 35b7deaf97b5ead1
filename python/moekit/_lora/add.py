"""Gives a model fresh adapters."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import nn

from moekit._lora.factors import Factors
from moekit._lora.sites import Site, expert_sites, linear_sites, usual_type
from moekit._storage import on_behalf_of


def add_lora(
    model: nn.Module,
    rank: int,
    alpha: float | None = None,
    *,
    moe_rank_scaling: bool = False,
    use_rslora: bool = False,
    target_modules: Iterable[str] = (),
    dtype: torch.dtype | None = None,
    freeze: bool = True,
) -> int:
    """Gives both projections of every routed expert an adapter, and returns the number of MoE layers.

    Args:
        model: A transformers model, which is switched to moekit, or a module that is or holds a `MoE`.
            Its experts may be quantised.
        rank: Of each adapter.
        alpha: An adapter's scale is `alpha` over its rank. By default it is `rank`.
        moe_rank_scaling: The experts' rank is `rank // top_k`, since a token meets `top_k` of them.
        use_rslora: The scale is `alpha` over the square root of the adapter's rank.
        target_modules: The ends of the names of linear layers to adapt as well, such as `"q_proj"`.
        dtype: Of the adapters; by default the model's.
        freeze: Every parameter without `lora_` in its name stops requiring a gradient.
    """
    with on_behalf_of("add_lora"):
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"rank must be a positive integer, got {rank!r}")
        alpha = rank if alpha is None else alpha
        if not math.isfinite(alpha):
            raise ValueError(f"alpha must be finite, got {alpha}")
        dtype = dtype or usual_type(model)
        if not dtype.is_floating_point or dtype.itemsize == 1:
            raise ValueError(f"dtype must be a float type of 16 bits or more, got {dtype}")
        experts = expert_sites(model)
        ranks = [(site, _scaled_rank(site, rank) if moe_rank_scaling else rank) for site in experts]
        ranks += [(site, rank) for site in _targeted(model, target_modules)]
        for site, its_rank in ranks:
            site.check_rank(its_rank)
            if site.factors is not None:
                raise ValueError(f"{site.name} has an adapter already")

    for site, its_rank in ranks:
        *leading, outputs, inputs = site.shape
        a = torch.empty((*leading, its_rank, inputs), dtype=dtype, device=site.device)
        scale = alpha / (math.sqrt(its_rank) if use_rslora else its_rank)
        factors = Factors(a, a.new_empty((*leading, outputs, its_rank)), scale)
        factors.reset_parameters()
        site.attach(factors)
    if freeze:
        freeze_base(model)
    return len(experts) // 2


def freeze_base(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if "lora_" not in name:
            parameter.requires_grad_(False)


def _scaled_rank(site: Site, rank: int) -> int:
    if site.top_k is None:
        raise ValueError(f"moe_rank_scaling needs the top-k of {site.path}, which no config gives")
    if rank < site.top_k:
        raise ValueError(
            f"moe_rank_scaling leaves the experts no rank: rank is {rank}, and top-k {site.top_k}"
        )
    if rank % site.top_k:
        warnings.warn(
            f"add_lora: top-k {site.top_k} does not divide rank {rank}; the experts get {rank // site.top_k}",
            stacklevel=4,
        )
    return rank // site.top_k


def _targeted(model: nn.Module, target_modules: Iterable[str]) -> list[Site]:
    targets = [target_modules] if isinstance(target_modules, str) else list(target_modules)
    linears = linear_sites(model)

    def matches(site: Site, target: str) -> bool:
        return f".{site.path}".endswith(f".{target}")

    for target in targets:
        if not any(matches(site, target) for site in linears):
            raise ValueError(
                f"target_modules names {target!r}, but no linear layer that can be adapted ends so"
            )
    return [site for site in linears if any(matches(site, target) for target in targets)]
