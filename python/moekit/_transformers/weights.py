"""An experts module's weights: running them, and replacing them by quantised ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit._experts import fused_experts
from moekit._lora.factors import add_lora_options
from moekit._quantized_experts import QuantizedExperts
from moekit._transformers.activation import activation_of
from moekit._transformers.own_layouts import own_layout

# The keyword argument, and the attribute, that hold the PackedRow which is going through a model.
PACKED_ROW = "moekit_packed_row"
# The attribute of a sharded experts module that takes its tokens to the other ranks.
DISPATCH = "_moekit_dispatch"


def first_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def plain_weights(module: Any) -> tuple[Any, Tensor]:
    """As `fused_experts` takes them, so the first may be a pair."""
    if layout := own_layout(module):
        return layout.matrices(module)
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
    layout = own_layout(module)
    starts = layout.names if layout else (first_name(module), "down_proj")
    for path, _ in list(module.named_parameters()):
        if path.startswith(starts) and not path.endswith("_bias"):
            owner, _, name = path.rpartition(".")
            delattr(module.get_submodule(owner), name)
    module.quantized = quantized


def run_experts(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, transposed: bool = False, **options: Any
) -> Tensor:
    options["transposed"] = transposed
    options["batch_invariant"] = is_batch_invariant(module)
    if (row := module.__dict__.get(PACKED_ROW)) is not None:
        ids = ids.masked_fill(~row.mask.to(ids.device).view(-1, 1), -1)
    if not module.__dict__.get("has_post_expert_norm"):
        return _run_on_any_rank(module, x, ids, weights, options)
    # Each expert's output is normalised before the sum, so each slot runs as a token of its own.
    slots, top_k = ids.reshape(-1, 1), ids.shape[1]
    ones = weights.new_ones(slots.shape)
    outputs = _run_on_any_rank(module, x.repeat_interleave(top_k, 0), slots, ones, options)
    known = ids.clamp(0, module.num_experts - 1)
    normed = module._apply_post_expert_norm(outputs, known.flatten()).unflatten(0, ids.shape)
    return torch.sum(normed * torch.where(ids == known, weights, 0)[..., None], 1).to(x.dtype)


def _run_on_any_rank(module: Any, x: Tensor, ids: Tensor, weights: Tensor, options: dict[str, Any]) -> Tensor:
    if (dispatch := module.__dict__.get(DISPATCH)) is None:
        return _run_here(module, x, ids, weights, **options)
    own_term = partial(dispatch.part.term, partial(_run_here, module))
    y: Tensor = dispatch.run(module, own_term, x, ids, weights, **options)
    return y


def _run_here(
    module: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    transposed: bool,
    quantized: QuantizedExperts | None = None,
    **options: Any,
) -> Tensor:
    activation = activation_of(module)
    add_lora_options(module, options)
    has_bias = getattr(module, "has_bias", False)
    if has_bias:
        options["b_gate_up"] = getattr(module, f"{first_name(module)}_bias")
        options.setdefault("b_down", module.down_proj_bias)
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


def forbid_saving(model: nn.Module, advice: str = "save the state_dict") -> None:
    """transformers would load what it saved with random experts."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.__dict__["save_pretrained"] = partial(_refuse_to_save, advice)


def _refuse_to_save(advice: str, *_args: Any, **_kwargs: Any) -> None:
    raise NotImplementedError(
        f"save_pretrained: transformers cannot load the experts as moekit holds them; {advice}"
    )
