"""Defines the torch.library operators, and keeps their missing gradients from passing for zeros."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("moekit", "DEF")


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines `torch.ops.moekit.<name>`, with no autograd formula. `fake` gets its arguments by name."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.moekit, name).default
    names = [argument.name for argument in operator._schema.arguments]

    def checked_fake(*values: Any) -> Any:
        # One weight left on the meta device leads here too, and must not get an unwritten result.
        arguments = dict(zip(names, values, strict=False))
        device = values[0].device
        for argument, value in arguments.items():
            if isinstance(value, Tensor) and value.device != device:
                function = name.removesuffix("_no_grad")
                raise ValueError(
                    f"{function}: {argument} must be on {device} as {names[0]} is, got {value.device}"
                )
        return fake(**arguments)

    torch.library.register_fake(operator, checked_fake, lib=_library)
    return operator


def _no_gradient(function: str) -> NotImplementedError:
    return NotImplementedError(
        f"{function}: moekit does not compute gradients yet; train this layer with another implementation"
    )


def _raise_no_gradient(_upstream: Tensor, _size: list[int], _dtype: torch.dtype, function: str) -> Tensor:
    raise _no_gradient(function)


# torch.compile traces backward along with forward, so the error has to wait inside an operator.
_missing_gradient = define(
    "missing_gradient",
    "(Tensor upstream, SymInt[] size, ScalarType dtype, str function) -> Tensor",
    _raise_no_gradient,
    lambda upstream, size, dtype, function: upstream.new_empty(size, dtype=dtype),
)


def define_with_autograd(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """As `define`, for an operator whose last result joins the autograd graph. Its backward raises."""

    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _missing_gradient(upstream[-1], *size_and_type, name) if needed else None
            for size_and_type, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        )

    operator = define(name, schema, kernel, fake)
    torch.library.register_autograd(operator, backward, setup_context=remember_inputs, lib=_library)
    return operator


def tracks_gradient(function: str, arguments: Sequence[Any]) -> bool:
    """Whether a call must take the operator with autograd, which costs more host time."""
    # Forward mode has no formula to raise from: PyTorch would give a tangent of zero.
    if forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in arguments
    ):
        raise _no_gradient(function)
    if torch.is_grad_enabled():
        for value in arguments:
            if getattr(value, "requires_grad", False):
                return True
    return False
