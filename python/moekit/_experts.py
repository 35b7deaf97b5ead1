"""The routed experts of a layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moekit import _core, _experts_operator, _training
from moekit._input_transform import InputTransform
from moekit._quantize import QuantizedGateUp
from moekit._quantized_weight import QuantizedWeight
from moekit._tensors import flatten_tokens
from moekit._training import Lora

_NO_TENSORS = (None, None, None)
_NO_LAYOUT = (0,) * 7


def fused_experts(
    x: Tensor,
    w_gate_up: Tensor | tuple[Tensor, Tensor] | QuantizedGateUp,
    w_down: Tensor | QuantizedWeight,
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
    input_format: str = "plain",
    gate_up_input: InputTransform | None = None,
    down_input: InputTransform | None = None,
    batch_invariant: bool = False,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
) -> Tensor:
    """Returns `addend + Σ_j topk_weights[j] · expert[topk_ids[j]](x)` for each token, shaped like `x`.

    Args:
        x: `[..., hidden]`, fp32, fp16 or bf16; in the weights' type unless they are quantised.
        w_gate_up: `[experts, 2·inter, hidden]`, gate rows first, or a pair `(gate, up)` of
            `[experts, inter, hidden]`. If the activation has no gate, the up projection alone.
        w_down: `[experts, hidden, inter]`. Either all the weights are `QuantizedWeight`s, or none.
        topk_ids: `[..., top_k]`, int32 or int64. An id that is not held here, such as -1, adds nothing.
        topk_weights: `[..., top_k]`, fp32, fp16 or bf16.
        activation: A name and any parameters, such as `"relu2"` or `"clamped_swiglu:limit=10"`.
        b_gate_up: `[experts, 2·inter]`, or a pair if `w_gate_up` is one. A quantised pair takes either.
        b_down: `[experts, hidden]`. The routing weight multiplies it too.
        transposed: The weights are stored `[experts, in, out]`.
        interleaved: The gate has the even rows of `w_gate_up` and `b_gate_up`, and up the odd ones.
        first_expert: The id of the first expert in the weights, for a shard.
        identity_ids: Ids whose slot adds `weight · x`.
        weight_on_input: Computes `expert(weight · x)` in place of `weight · expert(x)`.
        addend: Shaped like `x`, such as a shared expert's output.
        tactic: A tactic or a back end to keep to; `explain` lists them.
        chunk_tokens: Longer inputs run in chunks of at most this many, which bounds the workspace.
        input_format: With quantised weights, what each GEMM's input is quantised to, such as `"fp8_block"`.
        gate_up_input: With quantised weights, the first GEMM's input order, pre-scale and static scale.
        down_input: Likewise for the second.
        batch_invariant: Keeps to kernels that give a token the same bits in any batch.
        gate_up_lora: An adapter on the first projection, of any float type.
        down_lora: Likewise on the second.
    """
    shape = None
    if x.dim() != 2:
        shape = x.shape
        x, topk_ids, topk_weights, addend = _flat_tokens(x, topk_ids, topk_weights, addend)
    given = (
        x, w_gate_up, w_down, topk_ids, topk_weights, activation, b_gate_up, b_down, transposed, interleaved,
        first_expert, identity_ids, weight_on_input, addend, tactic, chunk_tokens,
        input_format, gate_up_input, down_input, batch_invariant,
    )  # fmt: skip
    y = None
    if gate_up_lora is None and down_lora is None and not is_compiling():
        y = _core.try_experts(given, QuantizedWeight, InputTransform)
    if y is None:
        y = _training.run(_operator_arguments(*given), gate_up_lora, down_lora)
    return y if shape is None else y.view(shape)


@dataclass(frozen=True)
class Explanation:
    """How a call would run."""

    layer: str
    """Its sizes, activation and weight format."""
    kernel: str
    """The tactic that would run."""
    origin: str
    """What chose it: "tuned", "cost_model" or "forced"."""
    reason: str
    """The row of a tuning table that chose it, or why none did."""
    workspace_bytes: int
    tactics: dict[str, str | None]
    """Every tactic for this kind of device, with the reason that it cannot run this call, or None."""


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Takes the arguments of `fused_experts`, and says how that call would run, without running it.

    It describes the base layer's forward pass: adapters and gradients are left out.
    """
    kwargs = {name: value for name, value in kwargs.items() if name not in ("gate_up_lora", "down_lora")}
    with torch.no_grad():
        call, _ = _experts_operator.prepare(*_training.under_autocast(_operator_arguments(*args, **kwargs)))
    return Explanation(call.layer(), *call.choice(), call.workspace_bytes(), call.tactics())


def last_kernel() -> str | None:
    """The tactic of this thread's latest `fused_experts` call, or None before the first."""
    return _core.last_kernel()


def _operator_arguments(
    x: Tensor,
    w_gate_up: Any,
    w_down: Any,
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
    input_format: str = "plain",
    gate_up_input: InputTransform | None = None,
    down_input: InputTransform | None = None,
    batch_invariant: bool = False,
) -> tuple[Any, ...]:
    if x.dim() != 2:
        x, topk_ids, topk_weights, addend = _flat_tokens(x, topk_ids, topk_weights, addend)

    w_up = b_up = None
    quantized = isinstance(w_down, QuantizedWeight)
    if isinstance(w_gate_up, tuple):
        w_gate_up, w_up = _pair("w_gate_up", w_gate_up)
    if isinstance(b_gate_up, tuple):
        b_gate_up, b_up = _pair("b_gate_up", b_gate_up)
    if b_gate_up is not None and (b_up is None) != (w_up is None) and (w_up is None or not quantized):
        raise ValueError("fused_experts: b_gate_up must be a pair if w_gate_up is one, and only then")

    others: tuple[Any, ...] = ()
    if quantized or isinstance(w_gate_up, QuantizedWeight) or isinstance(w_up, QuantizedWeight):
        w_gate_up, w_up, w_down, others = _quantized_arguments(
            w_gate_up, w_up, w_down, input_format, gate_up_input, down_input
        )
    elif input_format != "plain" or gate_up_input is not None or down_input is not None:
        raise ValueError("fused_experts: input_format, gate_up_input and down_input need quantised weights")

    first_identity = identity_count = 0
    if identity_ids is not None:
        if not isinstance(identity_ids, range) or identity_ids.step != 1:
            raise ValueError(f"fused_experts: identity_ids must be a range with step 1, got {identity_ids}")
        first_identity, identity_count = identity_ids.start, len(identity_ids)

    return (
        x, w_gate_up, w_down, topk_ids, topk_weights, activation, addend, b_gate_up, b_down, w_up, b_up,
        transposed, interleaved, weight_on_input, first_expert, first_identity, identity_count, tactic,
        chunk_tokens, batch_invariant, *others,
    )  # fmt: skip


def _flat_tokens(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, addend: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if x.dim() == 0:
        raise ValueError("fused_experts: x must be [..., hidden], got a scalar")
    tokens = x.shape[:-1]
    return (
        flatten_tokens("fused_experts", "x", x, tokens),
        flatten_tokens("fused_experts", "topk_ids", topk_ids, tokens),
        flatten_tokens("fused_experts", "topk_weights", topk_weights, tokens),
        None if addend is None else flatten_tokens("fused_experts", "addend", addend, tokens),
    )


def _quantized_arguments(
    first: Any, up: Any, down: Any, input_format: str, gate_up_input: Any, down_input: Any
) -> tuple[Tensor, Tensor | None, Tensor, tuple[Any, ...]]:
    format = getattr(down, "format", None)
    for weight in (first, down) if up is None else (first, up, down):
        if not isinstance(weight, QuantizedWeight) or weight.format != format:
            kinds = [getattr(w, "format", type(w).__name__) for w in (first, up, down) if w is not None]
            raise ValueError(f"fused_experts: the weights must all have one format, got {', '.join(kinds)}")
    # A module's attribute look-up would cost a microsecond for each buffer.
    first_values, *first_others = first._buffers.values()
    up_values, *up_others = (None, *_NO_TENSORS) if up is None else up._buffers.values()
    down_values, *down_others = down._buffers.values()
    layouts = first._layout + (_NO_LAYOUT if up is None else up._layout) + down._layout
    others = (format, input_format, layouts, *first_others, *up_others, *down_others)
    if gate_up_input is not None or down_input is not None:
        others += _transform_tensors("gate_up_input", gate_up_input) + _transform_tensors(
            "down_input", down_input
        )
    return first_values, up_values, down_values, others


def _transform_tensors(name: str, transform: Any) -> tuple[Tensor | None, ...]:
    if transform is None:
        return _NO_TENSORS
    if not isinstance(transform, InputTransform):
        raise ValueError(f"fused_experts: {name} must be an InputTransform, got a {type(transform).__name__}")
    return tuple(transform._buffers.values())


def _pair(name: str, tensors: tuple[Any, Any]) -> tuple[Any, Any]:
    if len(tensors) != 2:
        raise ValueError(
            f"fused_experts: {name} must be a tensor or a pair of tensors, got {len(tensors)} of them"
        )
    return tensors
