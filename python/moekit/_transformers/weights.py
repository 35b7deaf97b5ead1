"""An experts module's weights: running them, and replacing them by quantised ones."""

from typing import Any

from torch import Tensor, nn

from moekit._experts import fused_experts
from moekit._lora.factors import add_lora_options
from moekit._quantized_experts import QuantizedExperts
from moekit._transformers.activation import activation_of

# The keyword argument, and the attribute, that hold the PackedRow which is going through a model.
PACKED_ROW = "moekit_packed_row"


def first_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def plain_weights(module: Any) -> tuple[Tensor, Tensor]:
    first, down = getattr(module, first_name(module)), module.down_proj
    # LongCat's also has unused entries for the identity experts.
    return first if first.shape[0] == down.shape[0] else first[: down.shape[0]], down


def is_interleaved(module: Any) -> bool:
    return getattr(module, "has_gate", True) and not getattr(module, "is_concatenated", True)


def is_batch_invariant(module: nn.Module) -> bool:
    return bool(module.__dict__.get("_moekit_batch_invariant"))


def set_batch_invariant(module: nn.Module, wanted: bool) -> None:
    module.__dict__["_moekit_batch_invariant"] = wanted


def quantized_weights(module: nn.Module) -> Any:
    """The QuantizedExperts that `replace_weights` put in, or None."""
    return module._modules.get("quantized")


def require_own_weights(module: nn.Module) -> None:
    if any(weight.is_meta or type(weight) is not nn.Parameter for weight in module.parameters()):
        raise NotImplementedError("moekit cannot take over weights that are offloaded or sharded")


def replace_weights(module: nn.Module, quantized: QuantizedExperts) -> None:
    """Frees the matrices and their scales. The biases stay."""
    for name in list(module._parameters):
        if name.startswith((first_name(module), "down_proj")) and not name.endswith("_bias"):
            delattr(module, name)
    module.quantized = quantized


def run_experts(
    module: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    transposed: bool = False,
    quantized: QuantizedExperts | None = None,
    **options: Any,
) -> Tensor:
    activation = activation_of(module)
    options["batch_invariant"] = is_batch_invariant(module)
    add_lora_options(module, options)
    if (row := module.__dict__.get(PACKED_ROW)) is not None:
        ids = ids.masked_fill(~row.mask.to(ids.device).view(-1, 1), -1)
    has_bias = getattr(module, "has_bias", False)
    if has_bias:
        options["b_gate_up"], options["b_down"] = (
            getattr(module, f"{first_name(module)}_bias"),
            module.down_proj_bias,
        )
    if quantized is None:
        quantized = quantized_weights(module)
    # Under autocast the hidden states may have another type than the parameters.
    if quantized is not None:
        io = x.to(module.down_proj_bias.dtype) if has_bias else x
        interleaved = is_interleaved(module) and has_bias
        y = quantized.forward(io, ids, weights, activation, interleaved=interleaved, **options)
    else:
        first, down = plain_weights(module)
        io = x if x.dtype == down.dtype else x.to(down.dtype)
        if observer := module.__dict__.get("_moekit_observer"):
            observer(io, ids, weights if options.get("weight_on_input") else None)
        layout: dict[str, Any] = {"transposed": transposed, "interleaved": is_interleaved(module)}
        y = fused_experts(io, first, down, ids, weights, activation, **layout, **options)
    return y if io is x else y.to(x.dtype)


def forbid_saving(model: nn.Module) -> None:
    """transformers would load what it saved with random experts."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.__dict__["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*_args: Any, **_kwargs: Any) -> None:
    raise NotImplementedError(
        "save_pretrained: transformers cannot load the experts as moekit holds them; save the state_dict"
    )
