"""Makes a kernel a torch.library operator, and keeps a missing gradient from passing for zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moekit import _core

_library = torch.library.Library("moekit", "DEF")

_kernels: dict[str, Callable[..., Any]] = {}
# These record a plain call for autograd, at a fraction of the dispatcher's cost.
_recorders: dict[str, Callable[..., Any]] = {}


def define(
    name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *, gradient: bool = False
) -> Callable[..., Any]:
    """Defines `torch.ops.moekit.<name>`, and returns a function of its positional arguments that runs it.

    `fake` gets the arguments by name. With `gradient`, a call of `differentiate` must follow. Without it, a
    gradient can reach the results, and then raises.
    """
    operator = _register(name, schema, kernel, fake)

    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _missing_gradient(upstream[-1], *size_and_type, name) if needed else None
            for size_and_type, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        )

    _kernels[name] = kernel
    if not gradient:
        torch.library.register_autograd(operator, backward, setup_context=remember_inputs, lib=_library)

    def call(*arguments: Any) -> Any:
        # Forward mode has no formula to raise from: PyTorch would give a tangent of zero.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise _no_gradient(name)
        if not _needs_dispatcher(arguments):
            return kernel(*arguments)
        if gradient and not _needs_dispatcher(arguments, for_autograd=False):
            return _recorders[name](*arguments)
        return operator(*arguments)

    return call


def differentiate(name: str, remember: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives an operator its gradient, in the terms of `torch.library.register_autograd`."""
    torch.library.register_autograd(f"moekit::{name}", backward, setup_context=remember, lib=_library)
    kernel = _kernels[name]

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        remember(ctx, arguments, output)
        return output

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"moekit_{name}", (torch.autograd.Function,), passes)
    _recorders[name] = function.apply


def compose(name: str, schema: str, body: Callable[..., Any]) -> None:
    """Defines an operator in terms of others, from which it takes its shapes and its gradient."""
    _library.define(name + schema)
    _library.impl(name, body, "CompositeImplicitAutograd")


def _needs_dispatcher(arguments: tuple[Any, ...], for_autograd: bool = True) -> bool:
    """False if PyTorch's dispatcher would only call the kernel, at more than the kernel's own host cost."""
    return torch.compiler.is_compiling() or not _core.are_plain(arguments, for_autograd)


def _register(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.moekit, name).default
    names = [argument.name for argument in operator._schema.arguments]

    def checked_fake(*values: Any) -> Any:
        # One weight left on the meta device leads here too, and must not get an unwritten result.
        arguments = dict(zip(names, values, strict=False))
        first = next(argument for argument, value in arguments.items() if isinstance(value, Tensor))
        device = arguments[first].device
        for argument, value in arguments.items():
            if isinstance(value, Tensor) and value.device != device:
                raise ValueError(f"{name}: {argument} must be on {device} as {first} is, got {value.device}")
        return fake(**arguments)

    torch.library.register_fake(operator, checked_fake, lib=_library)
    return operator


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _no_gradient(function: str) -> NotImplementedError:
    return NotImplementedError(f"{function}: moekit computes only first derivatives, in reverse mode")


def _raise_no_gradient(_upstream: Tensor, _size: list[int], _dtype: torch.dtype, function: str) -> Tensor:
    raise _no_gradient(function)


# torch.compile traces backward along with forward, so the error has to wait inside an operator.
_missing_gradient = _register(
    "missing_gradient",
    "(Tensor upstream, SymInt[] size, ScalarType dtype, str function) -> Tensor",
    _raise_no_gradient,
    lambda upstream, size, dtype, function: upstream.new_empty(size, dtype=dtype),
)
