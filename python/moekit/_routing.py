"""From a router's logits to expert ids and weights."""

from typing import Any

import torch
from torch import Tensor

from moekit import _core, _router_gradient
from moekit._operator import compose, define, differentiate
from moekit._tensors import current_stream, flatten_tokens, real_tokens, with_adjacent_columns


def route(
    logits: Tensor,
    top_k: int,
    method: str = "renormalize",
    *,
    renormalize: bool | None = None,
    scale: float = 1.0,
    groups: int = 1,
    kept_groups: int | None = None,
    jitter: float | None = None,
    selection_bias: Tensor | None = None,
    expert_scale: Tensor | None = None,
    token_ids: Tensor | None = None,
    expert_table: Tensor | None = None,
    fused_shared: int = 0,
    shared_gate_logits: Tensor | None = None,
    topk_ids: Tensor | None = None,
    token_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns int64 ids and fp32 weights, each `[..., top_k + fused_shared]`, best expert first.

    The lower index wins a tie, and a NaN ranks last.

    Args:
        logits: `[..., experts]`, fp32, fp16 or bf16.
        top_k: How many experts each token takes.
        method: Such as `"softmax"`, `"renormalize"` or `"deepseek_v3"`.
        renormalize: Whether the chosen scores are divided by their sum; by default the method decides.
        scale: Multiplies the weights last (`routed_scaling_factor`).
        groups: The experts form this many consecutive groups (`n_group`).
        kept_groups: Only the best groups are chosen from (`topk_group`).
        jitter: Sparsemixer's ε.
        selection_bias: `[experts]`, added to the scores for the choice alone.
        expert_scale: `[experts]`, multiplies each chosen expert's weight.
        token_ids: `[...]`, rows of `expert_table`.
        expert_table: `[vocabulary, top_k]`, the experts of each token id, in place of a choice by score.
        fused_shared: Shared experts stored after the routed ones. Every token takes them, with weight 1.
        shared_gate_logits: `[...]`; the fused shared experts then weigh `sigmoid(logit)`.
        topk_ids: The ids of an earlier call, to replay in place of a choice. The weights follow `logits`.
        token_mask: `[...]`, false or 0 for padding, whose slots all get id -1 and weight 0.
    """
    if logits.dim() == 0:
        raise ValueError("route: logits must be [..., experts], got a scalar")
    tokens = logits.shape[:-1]
    if len(tokens) != 1:
        logits = flatten_tokens("route", "logits", logits, tokens)
        if token_ids is not None:
            token_ids = flatten_tokens("route", "token_ids", token_ids, tokens, rows=False)
        if shared_gate_logits is not None:
            shared_gate_logits = flatten_tokens(
                "route", "shared_gate_logits", shared_gate_logits, tokens, rows=False
            )
    if topk_ids is not None:
        if method == "sparsemixer":
            raise ValueError(
                "route: cannot replay topk_ids with sparsemixer, whose weights need its own choice"
            )
        if topk_ids.shape != (*tokens, top_k + fused_shared) or topk_ids.is_floating_point():
            raise ValueError(
                f"route: topk_ids must be integers {[*tokens, top_k + fused_shared]}, "
                f"got {topk_ids.dtype} {list(topk_ids.shape)}"
            )
        # The record is a table with a row for each token, and what would steer a choice has no part.
        expert_table = flatten_tokens("route", "topk_ids", topk_ids, tokens)[:, :top_k].long()
        token_ids = torch.arange(logits.shape[0], device=logits.device)
        selection_bias, groups, kept_groups = None, 1, None
    arguments = (
        logits, top_k, method, renormalize, scale, groups, kept_groups, jitter, fused_shared, selection_bias,
        expert_scale, token_ids, expert_table, shared_gate_logits,
    )  # fmt: skip
    weights, ids = _operator(*arguments)
    if token_mask is not None:
        real = real_tokens("route", token_mask, tokens)[:, None]
        ids, weights = torch.where(real, ids, -1), torch.where(real, weights, 0)
    if len(tokens) != 1:
        return ids.view(*tokens, ids.shape[1]), weights.view(*tokens, ids.shape[1])
    return ids, weights


# The operator returns the weights first. `torch.library.opcheck` adds every result into the first one, in
# place, which fails if that holds integers.
_SCHEMA = """(
    Tensor logits, int top_k, str method, bool? renormalize, float scale, int groups, int? kept_groups,
    float? jitter, int fused_shared, Tensor? selection_bias, Tensor? expert_scale, Tensor? token_ids,
    Tensor? expert_table, Tensor? shared_gate_logits
) -> (Tensor, Tensor)"""


def _outputs(logits: Tensor, top_k: int, fused_shared: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k + fused_shared)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _kernel(
    logits: Tensor,
    top_k: int,
    method: str,
    renormalize: bool | None,
    scale: float,
    groups: int,
    kept_groups: int | None,
    jitter: float | None,
    fused_shared: int,
    *extras: Tensor | None,
) -> tuple[Tensor, Tensor]:
    routing = _core.Routing(
        logits.shape[1], top_k, method, renormalize, scale, groups, kept_groups, jitter, fused_shared
    )
    weights, ids = _outputs(logits, top_k, fused_shared)
    selection_bias, expert_scale, token_ids, expert_table, shared_gate_logits = (
        None if extra is None else extra.contiguous() for extra in extras
    )
    routing.run(
        with_adjacent_columns(logits),
        ids,
        weights,
        selection_bias,
        expert_scale,
        token_ids,
        expert_table,
        shared_gate_logits,
        current_stream(logits),
        torch.get_num_threads(),
    )
    return weights, ids


_operator = define("route_weights", _SCHEMA, _kernel, _outputs, gradient=True)
differentiate("route_weights", _router_gradient.remember, _router_gradient.backward)
# Exported graphs may call this one, which returns the ids first.
compose("route", _SCHEMA, lambda *arguments: torch.ops.moekit.route_weights(*arguments)[::-1])
