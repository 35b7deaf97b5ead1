"""The auxiliary losses of a router."""

import torch
from torch import Tensor

from moekit._router_gradient import METHODS, scores_of
from moekit._tensors import flatten_tokens, real_tokens


def load_balancing_loss(
    logits: Tensor, topk_ids: Tensor, token_mask: Tensor | None = None, *, method: str = "renormalize"
) -> Tensor:
    """Returns `experts · Σ_e f_e · p_e`, in fp32, which is 1 when the load is even.

    `f_e` is the share of the slots that chose expert e, and `p_e` its mean share of a token's scores.

    Args:
        logits: `[..., experts]`.
        topk_ids: `[..., top_k]`. Ids that name none of those experts, such as -1, are not counted.
        token_mask: `[...]`, false or 0 for padding, which is left out. With no token left, the loss is 0.
        method: As for `route`. It says how logits become scores.
    """
    function = "load_balancing_loss"
    if method not in METHODS:
        raise ValueError(f"{function}: unknown method '{method}'; the methods are {', '.join(METHODS)}")
    z, real = _without_padding(function, logits, token_mask)
    if topk_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{function}: topk_ids must be int32 or int64, got {topk_ids.dtype}")
    ids = flatten_tokens(function, "topk_ids", topk_ids, logits.shape[:-1]).long()
    experts = z.shape[1]
    counted = ((ids >= 0) & (ids < experts) & real[:, None]).long()
    # Integers, so that the order of the additions does not matter.
    counts = ids.new_zeros(experts).scatter_add(0, ids.clamp(0, experts - 1).flatten(), counted.flatten())
    scores = scores_of(z, METHODS[method].scoring)
    shares = scores / scores.sum(1, keepdim=True).clamp(min=1e-20)
    return experts * (counts / counts.sum().clamp(min=1) * _mean(shares, real[:, None])).sum()


def router_z_loss(logits: Tensor, token_mask: Tensor | None = None) -> Tensor:
    """Returns the mean over tokens of `logsumexp(logits)²`, in fp32. `token_mask` leaves padding out."""
    z, real = _without_padding("router_z_loss", logits, token_mask)
    return _mean(z.logsumexp(1).square(), real)


def _without_padding(function: str, logits: Tensor, token_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Padding gets logits of 0, so that a NaN in it reaches neither the loss nor a gradient."""
    if logits.dim() == 0 or logits.shape[-1] == 0 or not logits.is_floating_point():
        raise ValueError(
            f"{function}: logits must be floats [..., experts], got {logits.dtype} {list(logits.shape)}"
        )
    z = flatten_tokens(function, "logits", logits, logits.shape[:-1]).float()
    if token_mask is None:
        return z, z.new_ones(z.shape[0], dtype=torch.bool)
    real = real_tokens(function, token_mask, logits.shape[:-1])
    return torch.where(real[:, None], z, 0), real


def _mean(values: Tensor, real: Tensor) -> Tensor:
    return (values * real).sum(0) / real.sum().clamp(min=1)
