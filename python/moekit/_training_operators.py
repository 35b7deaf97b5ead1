"""The operators behind `fused_experts` when it has gradients or adapters.

Each takes some arguments of its own, then the adapters', then those of the inference operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit import _core, _experts_operator
from moekit._operator import define, differentiate
from moekit._tensors import with_adjacent_columns

_ADAPTERS = """
    Tensor? gate_up_a, Tensor? gate_up_b, float gate_up_scale,
    Tensor? down_a, Tensor? down_b, float down_scale,
"""
NO_ADAPTER = (None, None, 1.0)
_SHARED = _ADAPTERS + _experts_operator.ARGUMENTS
_NAMES = [argument.name for argument in torch._C.parse_schema(f"shared({_SHARED}) -> ()").arguments]

# The binding takes the gradients in this order.
_DIFFERENTIABLE = (
    "x", "topk_weights", "w_gate_up", "w_up", "b_gate_up", "b_up", "w_down", "b_down",
    "gate_up_a", "gate_up_b", "down_a", "down_b",
)  # fmt: skip
_PLACES = [_NAMES.index(name) for name in _DIFFERENTIABLE]
_X, _ADDEND = _NAMES.index("x"), _NAMES.index("addend")


def _by_name(arguments: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher leaves out last arguments that have their defaults."""
    return dict(zip(_NAMES, arguments, strict=False))


def _training_call(call: _core.ExpertsCall, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    layout = named.get("transposed", False), named.get("interleaved", False)
    return _core.TrainingCall(call, named.get("tactic") or "", *layout, *arguments[:_X])


def _workspace(call: _core.TrainingCall, x: Tensor, backward: bool) -> Tensor:
    return x.new_empty((call.workspace_bytes(backward),), dtype=torch.uint8)


def _empty_saved(saves: bool, named: dict[str, Any]) -> Tensor:
    """As `saved_bytes_per_token` has it, but for symbolic sizes too."""
    x: Tensor = named["x"]
    if not saves:
        return x.new_empty((0,), dtype=torch.uint8)
    if named.get("format") is None:
        inter = named["w_down"].shape[1 if named.get("transposed") else 2]
    else:
        inter = named["layouts"][_experts_operator.DOWN_INPUTS]
    parts = named["topk_ids"].shape[1] * (1 + _core.is_gated(named["activation"]))
    return x.new_empty((x.shape[0], parts * ((inter * x.itemsize + 15) // 16 * 16)), dtype=torch.uint8)


def _forward(saves: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    named = _by_name(arguments)
    call, y = _experts_operator.prepare(*arguments[_X:])
    saved = _empty_saved(saves, named)
    try:
        training = _training_call(call, arguments, named)
    except NotImplementedError:
        if named["gate_up_a"] is not None or named["down_a"] is not None:
            raise
        # A layer that cannot be trained still runs. Its backward pass, if there is one, raises this error.
        return _experts_operator.kernel(*arguments[_X:]), saved
    workspace = _workspace(training, y, backward=False)
    training.forward(saved if saves else None, workspace.data_ptr(), torch.get_num_threads())
    return y, saved


def _fake_forward(saves: bool, **named: Any) -> tuple[Tensor, Tensor]:
    return named["x"].new_empty(named["x"].shape), _empty_saved(saves, named)


def _empty_gradients(wanted: Sequence[bool], **named: Any) -> tuple[Tensor, ...]:
    """A weight's lies as the weight does, so that autograd need not copy it. An unwanted one is empty."""

    def like(name: str) -> Tensor:
        tensor: Tensor = named[name]
        return tensor.new_empty(tensor.shape) if tensor.dim() == 2 else torch.empty_like(tensor)

    return tuple(
        like(name) if needed else named["x"].new_empty((0,))
        for name, needed in zip(_DIFFERENTIABLE, wanted, strict=True)
    )


def _backward(
    y_gradient: Tensor, saved: Tensor, wanted: Sequence[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    named = _by_name(arguments)
    # The call's own y is not used.
    call = _experts_operator.prepare(*arguments[_X:])[0]
    training = _training_call(call, arguments, named)
    gradients = _empty_gradients(wanted, **named)
    places = [gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True)]
    workspace = _workspace(training, saved, backward=True)
    training.backward(
        with_adjacent_columns(y_gradient), saved, places, workspace.data_ptr(), torch.get_num_threads()
    )
    return gradients


forward = define(
    "experts_forward", f"(bool saves, {_SHARED}) -> (Tensor, Tensor)", _forward, _fake_forward, gradient=True
)
_GRADIENTS = ", ".join(["Tensor"] * len(_DIFFERENTIABLE))
_run_backward = define(
    "experts_backward",
    f"(Tensor y_gradient, Tensor saved, bool[] wanted, {_SHARED}) -> ({_GRADIENTS})",
    _backward,
    _empty_gradients,
)


def _remember(ctx: Any, arguments: Sequence[Any], saved: Tensor | None) -> None:
    kept = [None if place == _ADDEND else value for place, value in enumerate(arguments)]
    ctx.tensor_places = [place for place, value in enumerate(kept) if isinstance(value, Tensor)]
    ctx.save_for_backward(saved, *(kept[place] for place in ctx.tensor_places))
    ctx.settings = [None if isinstance(value, Tensor) else value for value in kept]


def _gradients(ctx: Any, needed: Sequence[bool], y_gradient: Tensor | None) -> list[Tensor | None]:
    """For each of the shared arguments."""
    gradients: list[Tensor | None] = [None] * len(needed)
    if y_gradient is None:
        return gradients
    wanted = [place < len(needed) and needed[place] for place in _PLACES]
    if any(wanted):
        saved, *tensors = ctx.saved_tensors
        arguments = list(ctx.settings)
        for place, tensor in zip(ctx.tensor_places, tensors, strict=True):
            arguments[place] = tensor
        if saved is None:
            with torch.no_grad():
                saved = forward(True, *arguments)[1]
        results = _run_backward(y_gradient, saved, tuple(wanted), *arguments)
        for place, is_wanted, result in zip(_PLACES, wanted, results, strict=True):
            if is_wanted:
                gradients[place] = result
    if len(needed) > _ADDEND and needed[_ADDEND]:
        gradients[_ADDEND] = y_gradient
    return gradients


def _remember_training(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    # Zeros for the gradient of `saved` would be as large as it is.
    ctx.set_materialize_grads(False)
    _remember(ctx, inputs[1:], output[1] if inputs[0] else None)


differentiate(
    "experts_forward",
    _remember_training,
    lambda ctx, y_gradient, _: (None, *_gradients(ctx, ctx.needs_input_grad[1:], y_gradient)),
)
# The inference operator meets a gradient in programs that were traced without any. It has saved nothing, so
# its backward pass runs the forward pass again.
differentiate(
    "fused_experts",
    lambda ctx, inputs, output: _remember(ctx, (*NO_ADAPTER, *NO_ADAPTER, *inputs), None),
    lambda ctx, y_gradient: tuple(_gradients(ctx, (*[False] * _X, *ctx.needs_input_grad), y_gradient)[_X:]),
)
