"""vLLM's activations in moekit's terms."""

from typing import Any

_WITHOUT_PARAMETERS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def activation_of(moe: Any) -> str:
    """`moe` is the layer's FusedMoEConfig. A parameter that it leaves out has vLLM's default."""
    name, limit, alpha, beta = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    match name:
        case "silu" if limit is not None:
            return _clamped(1, 0, limit)
        case "swigluoai":
            return _clamped(_or(alpha, 1.702), _or(beta, 1), _or(limit, 7))
        case "swigluoai_uninterleave" if limit is not None:
            return _clamped(_or(alpha, 1), _or(beta, 0), limit)
        case "swiglustep":
            return f"step_swiglu:limit={_or(limit, 7)}"
        case "situ" if moe.activation_situ_beta is not None:
            up_cap = moe.activation_situ_linear_beta
            return f"situ:gate_cap={moe.activation_situ_beta}" + (
                "" if up_cap is None else f",up_cap={up_cap}"
            )
    if name not in _WITHOUT_PARAMETERS:
        raise NotImplementedError(f"it has no activation {name} with these parameters")
    return _WITHOUT_PARAMETERS[name]


def is_interleaved(moe: Any) -> bool:
    return bool(moe.activation.value == "swigluoai")


def _clamped(alpha: float, beta: float, limit: float) -> str:
    return f"clamped_swiglu:alpha={alpha},beta={beta},limit={limit}"


def _or(given: float | None, default: float) -> float:
    return default if given is None else given
