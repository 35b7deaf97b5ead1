"""`experts_implementation="moekit"`."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from moekit._import_hook import when_imported
from moekit._transformers.activation import activation_of
from moekit._transformers.own_layouts import own_layout
from moekit._transformers.stored import holds_fp8_or_fp4, read_fp8_experts
from moekit._transformers.weights import plain_weights, quantized_weights, run_experts

NAME = "moekit"


def register() -> None:
    when_imported("transformers.integrations.moe", lambda module: _add(module, "ExpertsInterface", forward))
    when_imported(
        "transformers.integrations.finegrained_fp8",
        lambda module: _add(module, "FP8ExpertsInterface", _fp8_forward),
    )
    when_imported("transformers.modeling_utils", _offer_quantizers)


def _add(module: Any, registry: str, function: Any) -> None:
    # An older transformers has no such registry, and must still import.
    if hasattr(module, registry):
        getattr(module, registry).register(NAME, function)


def _offer_quantizers(module: Any) -> None:
    """transformers' registry of quantisers goes by the checkpoint alone, so this wraps the look-up."""
    if (theirs := getattr(module, "get_hf_quantizer", None)) is None:
        return

    @wraps(theirs)
    def get_hf_quantizer(
        config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        ours = _quantizer_for(config, quantization_config)
        if ours is None:
            return theirs(config, quantization_config, device_map, *args, **kwargs)
        ours.validate_environment(device_map=device_map)
        return ours, config, device_map

    module.get_hf_quantizer = get_hf_quantizer


def _quantizer_for(config: Any, given: Any) -> Any:
    if getattr(config, "_experts_implementation", None) != NAME:
        return None
    for part in (config, config.get_text_config(decoder=True)):
        if stored := getattr(part, "quantization_config", None):
            from moekit._transformers.quantizers import quantizer_for

            return quantizer_for(config, stored, given)
    return None


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return run_experts(module, hidden_states, top_k_index, top_k_weights, module.is_transposed)


def _fp8_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not holds_fp8_or_fp4(module):
        return forward(module, hidden_states, top_k_index, top_k_weights)
    # After `set_experts_implementation` alone, the module keeps its weights, and can be switched back.
    if module.down_proj.dtype != torch.float8_e4m3fn and module.down_proj.is_cuda:
        raise NotImplementedError("moekit must pack FP4 experts for the GPU first: call moekit.patch(model)")
    return run_experts(module, hidden_states, top_k_index, top_k_weights, quantized=read_fp8_experts(module))


def require_supported(module: Any) -> None:
    """Raises NotImplementedError, with the reason, unless moekit can run this experts module."""
    if quantized_weights(module) is None and not holds_fp8_or_fp4(module):
        down = plain_weights(module)[1] if own_layout(module) else getattr(module, "down_proj", None)
        if not isinstance(down, Tensor) or down.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise NotImplementedError(
                f"moekit cannot run {type(module).__name__}: its weights are not stacked fp32, fp16 or bf16 "
                "tensors, nor those of an FP8 checkpoint"
            )
    activation_of(module)
