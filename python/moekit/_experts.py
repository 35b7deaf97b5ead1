"""The routed experts of a layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moekit import _core, _experts_operator
from moekit._tensors import flatten_tokens


def fused_experts(
    x: Tensor,
    w_gate_up: Tensor | tuple[Tensor, Tensor],
    w_down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "swiglu",
    *,
    b_gate_up: Tensor | tuple[Tensor, Tensor] | None = None,
    b_down: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    first_expert: int = 0,
    identity_ids: range | None = None,
    weight_on_input: bool = False,
    addend: Tensor | None = None,
    tactic: str | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """Returns `addend + Σ_j topk_weights[j] · expert[topk_ids[j]](x)` for each token, shaped like `x`.

    Args:
        x: `[..., hidden]`, in the weights' type: fp32, fp16 or bf16.
        w_gate_up: `[experts, 2·inter, hidden]`, gate rows first, or a pair `(gate, up)` of
            `[experts, inter, hidden]`. If the activation has no gate, the up projection alone.
        w_down: `[experts, hidden, inter]`.
        topk_ids: `[..., top_k]`, int32 or int64. An id that is not held here, such as -1, adds nothing.
        topk_weights: `[..., top_k]`, fp32, fp16 or bf16.
        activation: A name and any parameters, such as `"relu2"` or `"clamped_swiglu:limit=10"`.
        b_gate_up: `[experts, 2·inter]`, or a pair if `w_gate_up` is one.
        b_down: `[experts, hidden]`. The routing weight multiplies it too.
        transposed: The weights are stored `[experts, in, out]`.
        interleaved: The gate has the even rows of `w_gate_up` and `b_gate_up`, and up the odd ones.
        first_expert: The id of the first expert in the weights, for a shard.
        identity_ids: Ids whose slot adds `weight · x`.
        weight_on_input: Computes `expert(weight · x)` in place of `weight · expert(x)`.
        addend: Shaped like `x`, such as a shared expert's output.
        tactic: A tactic or a back end to keep to; `explain` lists them.
        chunk_tokens: Longer inputs run in chunks of at most this many, which bounds the workspace.
    """
    arguments = _operator_arguments(
        x, w_gate_up, w_down, topk_ids, topk_weights, activation, b_gate_up, b_down, transposed, interleaved,
        first_expert, identity_ids, weight_on_input, addend, tactic, chunk_tokens,
    )  # fmt: skip
    y: Tensor = _experts_operator.run(*arguments)
    return y if x.dim() == 2 else y.view(x.shape)


@dataclass(frozen=True)
class Explanation:
    """How a call would run."""

    layer: str
    """Its sizes, activation and weight format."""
    kernel: str
    """The tactic that would run."""
    workspace_bytes: int
    tactics: dict[str, str | None]
    """Every tactic for this kind of device, with the reason that it cannot run this call, or None."""


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Takes the arguments of `fused_experts`, and says how that call would run, without running it."""
    with torch.no_grad():
        call, _ = _experts_operator.prepare(*_operator_arguments(*args, **kwargs))
    return Explanation(call.layer(), call.kernel(), call.workspace_bytes(), call.tactics())


def last_kernel() -> str | None:
    """The tactic of this thread's latest `fused_experts` call, or None before the first."""
    return _core.last_kernel()


def _operator_arguments(
    x: Tensor,
    w_gate_up: Tensor | tuple[Tensor, Tensor],
    w_down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "swiglu",
    b_gate_up: Tensor | tuple[Tensor, Tensor] | None = None,
    b_down: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    first_expert: int = 0,
    identity_ids: range | None = None,
    weight_on_input: bool = False,
    addend: Tensor | None = None,
    tactic: str | None = None,
    chunk_tokens: int | None = None,
) -> tuple[Any, ...]:
    if x.dim() != 2:
        if x.dim() == 0:
            raise ValueError("fused_experts: x must be [..., hidden], got a scalar")
        tokens = x.shape[:-1]
        x = flatten_tokens("fused_experts", "x", x, tokens)
        topk_ids = flatten_tokens("fused_experts", "topk_ids", topk_ids, tokens)
        topk_weights = flatten_tokens("fused_experts", "topk_weights", topk_weights, tokens)
        if addend is not None:
            addend = flatten_tokens("fused_experts", "addend", addend, tokens)

    w_up = b_up = None
    if b_gate_up is not None and isinstance(b_gate_up, tuple) != isinstance(w_gate_up, tuple):
        raise ValueError("fused_experts: b_gate_up must be a pair if w_gate_up is one, and only then")
    if isinstance(w_gate_up, tuple):
        w_gate_up, w_up = _pair("w_gate_up", w_gate_up)
    if isinstance(b_gate_up, tuple):
        b_gate_up, b_up = _pair("b_gate_up", b_gate_up)

    first_identity = identity_count = 0
    if identity_ids is not None:
        if not isinstance(identity_ids, range) or identity_ids.step != 1:
            raise ValueError(f"fused_experts: identity_ids must be a range with step 1, got {identity_ids}")
        first_identity, identity_count = identity_ids.start, len(identity_ids)

    return (
        x, w_gate_up, w_down, topk_ids, topk_weights, activation, addend, b_gate_up, b_down, w_up, b_up,
        transposed, interleaved, weight_on_input, first_expert, first_identity, identity_count, tactic,
        chunk_tokens,
    )  # fmt: skip


def _pair(name: str, tensors: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if len(tensors) != 2:
        raise ValueError(
            f"fused_experts: {name} must be a tensor or a pair of tensors, got {len(tensors)} of them"
        )
    return tensors
