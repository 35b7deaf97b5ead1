"""Makes a kernel a torch.library operator, and keeps its missing gradient from passing for zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("moekit", "DEF")

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SCALARS = frozenset({type(None), bool, int, float, str, tuple, torch.dtype})


def define(
    name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Defines `torch.ops.moekit.<name>`, and returns a function of its positional arguments that runs it.

    `fake` gets the arguments by name. A gradient can reach the last result, and then raises.
    """
    operator = _register(name, schema, kernel, fake)

    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _missing_gradient(upstream[-1], *size_and_type, name) if needed else None
            for size_and_type, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(operator, backward, setup_context=remember_inputs, lib=_library)

    def call(*arguments: Any) -> Any:
        # Forward mode has no formula to raise from: PyTorch would give a tangent of zero.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise _no_gradient(name)
        return operator(*arguments) if _needs_dispatcher(arguments) else kernel(*arguments)

    return call


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """False if PyTorch's dispatcher would only call the kernel, at more than the kernel's own host cost."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return True
    grad_enabled = torch.is_grad_enabled()
    for value in arguments:
        kind = type(value)
        if kind in _SCALARS:
            continue
        if (
            kind not in _PLAIN_TENSORS
            or (grad_enabled and value.requires_grad)
            or value.is_meta
            or value.is_neg()
        ):
            return True
    return False


def _register(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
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
                raise ValueError(
                    f"{name}: {argument} must be on {device} as {names[0]} is, got {value.device}"
                )
        return fake(**arguments)

    torch.library.register_fake(operator, checked_fake, lib=_library)
    return operator


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _no_gradient(function: str) -> NotImplementedError:
    return NotImplementedError(
        f"{function}: moekit does not compute gradients yet; train this layer with another implementation"
    )


def _raise_no_gradient(_upstream: Tensor, _size: list[int], _dtype: torch.dtype, function: str) -> Tensor:
    raise _no_gradient(function)


# torch.compile traces backward along with forward, so the error has to wait inside an operator.
_missing_gradient = _register(
    "missing_gradient",
    "(Tensor upstream, SymInt[] size, ScalarType dtype, str function) -> Tensor",
    _raise_no_gradient,
    lambda upstream, size, dtype, function: upstream.new_empty(size, dtype=dtype),
)
