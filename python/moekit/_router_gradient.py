"""The gradient of `route`'s weights. The choice of experts has none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moekit import _core


class Method(NamedTuple):
    scoring: str
    renormalize: bool
    renormalize_epsilon: float
    jitter: float


METHODS = {name: Method(*settings) for name, settings in _core.routing_methods().items()}

# Below this logit, softplus is e^z to the last bit.
_FAR_BELOW_ZERO = -30


def finite_logits(logits: Tensor) -> Tensor:
    """In fp32. A NaN scores nothing, as in `route`."""
    return logits.float().nan_to_num(nan=torch.finfo(torch.float32).min)


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return logits.sigmoid()
    if scoring != "sqrt_softplus":
        return logits.softmax(-1)
    # The square root has no finite slope at 0.
    low = logits < _FAR_BELOW_ZERO
    return torch.where(
        low, (logits.clamp(max=0) / 2).exp(), softplus(logits.clamp(min=_FAR_BELOW_ZERO)).sqrt()
    )


def remember(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    logits, top_k, name, renormalize, scale, _, _, jitter, _, _, expert_scale, _, _, shared_logits = inputs
    method = METHODS[name]
    ctx.method = method._replace(
        renormalize=method.renormalize if renormalize is None else renormalize,
        jitter=method.jitter if jitter is None else jitter,
    )
    ctx.top_k, ctx.scale = top_k, scale
    ctx.save_for_backward(logits, output[1], expert_scale, shared_logits)


def backward(ctx: Any, upstream: Tensor, _ids_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    logits, ids, expert_scale, shared_logits = ctx.saved_tensors
    method: Method = ctx.method
    z = finite_logits(logits)
    ids = ids[:, : ctx.top_k]
    live, index = ids >= 0, ids.clamp(min=0)

    def by_expert(by_slot: Tensor) -> Tensor:
        return torch.zeros_like(z).scatter_add(1, index, by_slot)

    if method.scoring == "sparsemixer":
        rivals = _sparsemixer_shares(z, index, method.jitter)
        shares = rivals.gather(2, index[:, :, None])[:, :, 0]
    else:
        scores = scores_of(z, method.scoring)
        shares = scores.gather(1, index) * live
        if method.renormalize and method.scoring == "softmax":
            # The whole softmax may round every chosen score to 0.
            shares = z.gather(1, index).masked_fill(~live, torch.finfo(z.dtype).min).softmax(1) * live
    if method.renormalize:
        total = shares.sum(1, keepdim=True) + method.renormalize_epsilon
        shares = shares / torch.where(total > 0, total, 1)

    # The gradient by each chosen score's logarithm.
    unscaled = torch.where(live, upstream[:, : ctx.top_k], 0) * shares * ctx.scale
    by_log = unscaled if expert_scale is None else unscaled * expert_scale.float()[index]
    if method.renormalize:
        by_log = by_log - shares * by_log.sum(1, keepdim=True)

    if method.scoring == "sparsemixer":
        gradient = by_expert(by_log) - (by_log[:, :, None] * rivals).sum(1)
    elif method.scoring != "softmax":
        gradient = by_expert(by_log * _slope_of_log_score(z.gather(1, index), method.scoring))
    elif method.renormalize:
        gradient = by_expert(by_log)
    else:
        gradient = by_expert(by_log) - scores * by_log.sum(1, keepdim=True)

    gradients: list[Tensor | None] = [gradient.to(logits.dtype), *[None] * 13]
    if ctx.needs_input_grad[10]:
        gradients[10] = by_expert(unscaled).sum(0).to(expert_scale.dtype)
    if ctx.needs_input_grad[13]:
        share = shared_logits.float().sigmoid()
        gradients[13] = (upstream[:, ctx.top_k :].sum(1) * share * (1 - share)).to(shared_logits.dtype)
    return tuple(gradients)


def _slope_of_log_score(z: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return (-z).sigmoid()
    z = z.clamp(min=_FAR_BELOW_ZERO)
    return z.sigmoid() / (2 * softplus(z))


def _sparsemixer_shares(z: Tensor, index: Tensor, jitter: float) -> Tensor:
    """`[tokens, 2, experts]`: for each slot, a softmax over the experts that are near its winner."""
    winners, others = z.gather(1, index)[:, :, None], z[:, None]
    far = (winners - others) / torch.maximum(others.abs(), winners) > 2 * jitter
    taken = torch.arange(z.shape[1], device=z.device) == index[:, :1]
    far = far | torch.stack((torch.zeros_like(taken), taken), 1)
    return torch.where(far, -torch.inf, others).softmax(2)
