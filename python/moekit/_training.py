"""Takes a call of `fused_experts` to the right operator, if it is more than plain inference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit import _experts_operator, _training_operators
from moekit._training_operators import NO_ADAPTER


class Lora(NamedTuple):
    """An adapter for each expert: its matrix `W`, as `[out, in]`, acts as `W + scale · b @ a`."""

    a: Tensor
    """`[experts, rank, in]`."""
    b: Tensor
    """`[experts, out, rank]`. For gate and up, `out` has both, in the order of `b_gate_up`."""
    scale: float = 1.0


# Places among the inference operator's arguments.
_X, _W_GATE_UP, _W_DOWN, _TOPK_IDS, _TOPK_WEIGHTS = range(5)
_ADDEND, _B_GATE_UP, _B_DOWN, _W_UP, _B_UP = range(6, 11)
_CHUNK_TOKENS = 18
_BY_TOKEN = (_X, _TOPK_IDS, _TOPK_WEIGHTS, _ADDEND)
_OF_THE_LAYERS_TYPE = (_X, _W_GATE_UP, _W_DOWN, _ADDEND, _B_GATE_UP, _B_DOWN, _W_UP, _B_UP)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def run(arguments: tuple[Any, ...], gate_up_lora: Lora | None, down_lora: Lora | None) -> Tensor:
    given_type = arguments[_X].dtype
    arguments = under_autocast(arguments)
    x = arguments[_X]
    adapters = (*_flat("gate_up_lora", gate_up_lora, x), *_flat("down_lora", down_lora, x))
    saves = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad
        for value in (*adapters, *arguments[:_ADDEND], *arguments[_ADDEND + 1 : _B_UP + 1])
    )
    y: Tensor
    if saves or gate_up_lora is not None or down_lora is not None:
        parts = [_training_operators.forward(saves, *adapters, *chunk)[0] for chunk in _chunks(arguments)]
        y = parts[0] if len(parts) == 1 else torch.cat(parts)
    else:
        y = _experts_operator.run(*arguments)
    return y.to(given_type)


def under_autocast(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """16-bit weights keep their type. So do fp32 ones on the CPU, whose kernels would gain nothing."""
    x, w_down, bias = arguments[_X], arguments[_W_DOWN], arguments[_B_DOWN]
    if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return arguments
    held = w_down if w_down.dtype in _FLOATS else x if bias is None else bias
    dtype = torch.get_autocast_dtype("cuda") if x.is_cuda and held.dtype == torch.float32 else held.dtype
    return tuple(
        value.to(dtype)
        if place in _OF_THE_LAYERS_TYPE and value is not None and value.dtype in _FLOATS
        else value
        for place, value in enumerate(arguments)
    )


def _flat(name: str, lora: Lora | None, x: Tensor) -> tuple[Tensor | None, Tensor | None, float]:
    if lora is None:
        return NO_ADAPTER
    if not isinstance(lora, Lora) or not all(
        isinstance(factor, Tensor) and factor.is_floating_point() for factor in (lora.a, lora.b)
    ):
        raise ValueError(f"fused_experts: {name} must be a moekit.Lora of two float tensors and a scale")
    return lora.a.to(x.dtype), lora.b.to(x.dtype), float(lora.scale)


def _chunks(arguments: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """A training plan never cuts a call, so each chunk is a call of its own, and autograd adds them up."""
    longest, tokens = arguments[_CHUNK_TOKENS], arguments[_X].shape[0]
    by_token = [arguments[place] for place in _BY_TOKEN if arguments[place] is not None]
    # Bad arguments stay whole, for the operator to refuse.
    if longest is None or not 0 < longest < tokens or any(t.shape[:1] != (tokens,) for t in by_token):
        return [arguments]
    count = -(-tokens // longest)
    length = -(-tokens // count)
    return [
        tuple(
            value[first : first + length] if place in _BY_TOKEN and value is not None else value
            for place, value in enumerate(arguments)
        )
        for first in range(0, tokens, length)
    ]
