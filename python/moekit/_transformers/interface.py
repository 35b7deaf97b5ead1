"""`experts_implementation="moekit"`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from moekit._experts import fused_experts
from moekit._import_hook import when_imported
from moekit._transformers.activation import activation_of

NAME = "moekit"


def register() -> None:
    when_imported("transformers.integrations.moe", lambda module: _add(module, "ExpertsInterface", forward))
    when_imported(
        "transformers.integrations.finegrained_fp8",
        lambda module: _add(module, "FP8ExpertsInterface", _refuse_format),
    )


def _add(module: Any, registry: str, function: Any) -> None:
    # An older transformers has no such registry, and must still import.
    if hasattr(module, registry):
        getattr(module, registry).register(NAME, function)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _require_plain_sum(module)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return run_experts(
        hidden_states,
        getattr(module, first),
        module.down_proj,
        top_k_index,
        top_k_weights,
        activation_of(module),
        b_gate_up=getattr(module, f"{first}_bias") if module.has_bias else None,
        b_down=module.down_proj_bias if module.has_bias else None,
        transposed=module.is_transposed,
        interleaved=module.has_gate and not module.is_concatenated,
    )


def run_experts(x: Tensor, w_gate_up: Tensor, *args: Any, **options: Any) -> Tensor:
    """`fused_experts`, for a model whose hidden states may have another type, as under autocast."""
    if x.dtype == w_gate_up.dtype:
        return fused_experts(x, w_gate_up, *args, **options)
    return fused_experts(x.to(w_gate_up.dtype), w_gate_up, *args, **options).to(x.dtype)


def require_supported(module: Any) -> None:
    """Raises NotImplementedError, with the reason, unless moekit can run this experts module."""
    down = getattr(module, "down_proj", None)
    if not isinstance(down, Tensor) or down.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        _refuse_format(module)
    _require_plain_sum(module)
    activation_of(module)


def _require_plain_sum(module: Any) -> None:
    if module.__dict__.get("has_post_expert_norm"):
        raise NotImplementedError(
            f"moekit cannot run {type(module).__name__}: it normalises each expert's output before the sum"
        )


def _refuse_format(module: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"moekit cannot run {type(module).__name__}: its weights are not stacked fp32, fp16 or bf16 tensors"
    )
