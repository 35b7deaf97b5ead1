"""Finds out which activation an experts module applies, by running the module's own code."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moekit import _core
from moekit._transformers.own_layouts import activation_function

_PLAIN = ("relu2", "relu", "silu", "gelu", "gelu_tanh", "identity")
# From where the two GELUs differ to far past any clamp, which shows one that we were not told of.
_MAGNITUDES = (0.1, 0.5, 1.0, 2.0, 2.7, 4.0, 6.0, 8.0, 12.0, 20.0, 50.0, 300.0, 1e4)
# The module computes in fp32, where 1 + erf and 1 + tanh lose up to 1e-7·|gate|. The GELUs differ by 5e-4.
_TOLERANCE = 1e-5


def activation_of(module: Any) -> str:
    """The activation's name for `fused_experts`. Raises NotImplementedError if moekit has no such one."""
    # Reading these here lets the cache, and torch.compile's guards, notice when they differ.
    limit = module.__dict__.get("limit", module.__dict__.get("swiglu_limit"))
    alpha = module.__dict__.get("alpha", module.__dict__.get("swiglu_alpha"))
    if torch.compiler.is_compiling():
        # The compiler makes a number symbolic once two layers differ in it.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        limit = None if limit is None else guard_scalar(limit)
        alpha = None if alpha is None else guard_scalar(alpha)
    settings = f"{type(activation_function(module)).__name__} {limit} {alpha}"
    known: tuple[str, str] | None = getattr(module, "_moekit_activation", None)
    if known is not None and known[0] == settings:
        return known[1]
    name = _recognize(module, limit, alpha)
    if not torch.compiler.is_compiling():
        module._moekit_activation = (settings, name)
    return name


def _recognize(module: Any, limit: float | None, alpha: float | None) -> str:
    function = activation_function(module)
    problem = f"moekit cannot run {type(module).__name__}: its activation"
    if isinstance(function, torch.nn.Module) and list(function.parameters()):
        raise NotImplementedError(f"{problem}, {type(function).__name__}, has learned parameters")

    magnitudes = [*_MAGNITUDES, *([0.9 * limit, 1.5 * limit] if limit and math.isfinite(limit) else [])]
    values = torch.tensor(
        [sign * m for m in magnitudes for sign in (1, -1)], dtype=torch.float32, device="cpu"
    )
    gate, up = torch.cartesian_prod(values, values).unbind(1)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        theirs = activate(module, gate, up).double()

    gated = getattr(module, "has_gate", True)
    candidates = list(_gated_candidates(function, limit, alpha) if gated else _PLAIN)
    allowed = _TOLERANCE * (theirs.abs() + (up.abs() if gated else 1))
    for name in candidates:
        ours = theirs.new_tensor(_core.activate(name, gate.tolist(), up.tolist()))
        if ((ours - theirs).abs() <= allowed).all():
            return name
    raise NotImplementedError(
        f"{problem} (act_fn {type(function).__name__}, limit {limit}, alpha {alpha}) "
        f"gives other values than each of {'; '.join(candidates)}"
    )


# What torch.compiler.assume_constant_result does, without the seconds that it takes to import the compiler.
_recognize._dynamo_marked_constant = True  # type: ignore[attr-defined]


def activate(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    if not getattr(module, "has_gate", True):
        result = module.act_fn(up.clone())
    elif hasattr(module, "_apply_gate"):
        pairs = torch.stack((gate, up), dim=0 if getattr(module, "is_concatenated", True) else 1)
        result = module._apply_gate(pairs.view(1, -1))
    else:
        result = activation_function(module)(gate.clone()) * up
    return torch.flatten(result)


def _gated_candidates(function: Any, limit: float | None, alpha: float | None) -> Iterator[str]:
    bounded = limit is not None and 0 < limit < math.inf
    if bounded:
        yield f"clamped_swiglu:limit={limit}"
        yield f"step_swiglu:limit={limit}"
    if alpha:
        for beta in (1, 0):
            yield f"clamped_swiglu:alpha={alpha},beta={beta}" + (f",limit={limit}" if bounded else "")
    # Models name SiTU's caps in many ways, but set the gate's first.
    if caps := _positive_numbers_in(function):
        yield f"situ:gate_cap={caps[0]}" + (f",up_cap={caps[1]}" if len(caps) > 1 else "")
    yield from ("swiglu", "geglu", "geglu_tanh")


def _positive_numbers_in(function: Any) -> list[float]:
    parts = function.modules() if isinstance(function, torch.nn.Module) else ()
    return [
        value for part in parts for value in vars(part).values() if type(value) in (int, float) and value > 0
    ]
