"""Loaders for FP8 and MXFP4 checkpoints that keep the experts quantised on any machine.

transformers' own need kernels from its hub, and without them dequantise the whole model or fail.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from moekit._quantized_experts import QuantizedExperts
from moekit._storage import on_behalf_of
from moekit._transformers.stored import fp8_weight, holds_fp8_or_fp4, read_fp8_experts, read_mxfp4_experts
from moekit._transformers.weights import forbid_saving, replace_weights, require_own_weights

_MX_BLOCK = 32


def quantizer_for(config: Any, stored: Any, given: Any) -> HfQuantizer | None:
    """`stored` is the checkpoint's quantisation config, and `given` the caller's."""
    method = stored.get("quant_method") if isinstance(stored, dict) else stored.quant_method
    if method not in ("fp8", "mxfp8") and (method, config.model_type) != ("mxfp4", "gpt_oss"):
        return None
    settings: Any = AutoHfQuantizer.merge_quantization_configs(stored, given)
    if settings.dequantize:
        return None
    config.quantization_config = settings
    kind: Any = _Mxfp4Quantizer if method == "mxfp4" else _Fp8Quantizer
    quantizer: HfQuantizer = kind(settings, pre_quantized=True)
    return quantizer


class _Fp8Quantizer(FineGrainedFP8HfQuantizer):
    # Gradients pass through the frozen experts. Without the second flag, Trainer insists on PEFT's adapters.
    is_trainable = is_qat_trainable = True

    def validate_environment(self, *_args: Any, device_map: Any = None, **_kwargs: Any) -> None:
        _refuse_offloading(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        if _stores_gate_and_up_together(kwargs.get("checkpoint_files") or ()):
            return
        # transformers sizes the scales for one grid over gate and up, but joins a grid for each.
        for module in filter(holds_fp8_or_fp4, model.modules()):
            if module.has_gate and module.block_size and module.gate_up_proj.dtype == torch.float8_e4m3fn:
                experts, _, columns = module.gate_up_proj_scale_inv.shape
                rows = 2 * math.ceil(module.intermediate_dim / module.block_size[0])
                scales = module.gate_up_proj_scale_inv.new_empty((experts, rows, columns))
                module.gate_up_proj_scale_inv = nn.Parameter(scales, requires_grad=False)
                module._moekit_grid_for_each_half = True

    def _process_model_after_weight_loading(self, model: Any, **_kwargs: Any) -> Any:
        super()._process_model_after_weight_loading(model)  # type: ignore[no-untyped-call]
        for name, module in list(model.named_modules()):
            if holds_fp8_or_fp4(module):
                _take_over(name, module, read_fp8_experts)
            elif isinstance(module, FP8Linear) and module.weight.itemsize == 1:
                # With a wider weight, it runs as a plain linear layer.
                with on_behalf_of(name):
                    stored = fp8_weight(module.weight[None], module.weight_scale_inv[None], module.block_size)
                module.weight = nn.Parameter(stored.dequantize(model.config.dtype)[0], requires_grad=False)
        forbid_saving(model)
        return model


class _Mxfp4Quantizer(HfQuantizer):
    is_trainable = is_qat_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *_args: Any, device_map: Any = None, **_kwargs: Any) -> None:
        _refuse_offloading(device_map)

    def _process_model_before_weight_loading(self, model: Any, **_kwargs: Any) -> None:
        """Gives the experts the checkpoint's own tensors as parameters."""
        settings: Any = self.quantization_config
        for name, module in model.named_modules():
            if not name.endswith(".experts") or not should_convert_module(
                name, settings.modules_to_not_convert
            ):
                continue
            for projection in ("gate_up_proj", "down_proj"):
                experts, inputs, outputs = module._parameters.pop(projection).shape
                for part, last in (("blocks", (_MX_BLOCK // 2,)), ("scales", ())):
                    shape = (experts, outputs, inputs // _MX_BLOCK, *last)
                    empty = torch.empty(shape, dtype=torch.uint8, device="meta")
                    module.register_parameter(
                        f"{projection}_{part}", nn.Parameter(empty, requires_grad=False)
                    )
            # The model's initialiser would look for the plain weights.
            module._is_hf_initialized = True

    def _process_model_after_weight_loading(self, model: Any, **_kwargs: Any) -> Any:
        for name, module in list(model.named_modules()):
            if "down_proj_blocks" in module._parameters:
                for key, parameter in module.named_parameters(name):
                    # Left to transformers, it would be noise.
                    if not getattr(parameter, "_is_hf_initialized", False):
                        raise ValueError(f"the MXFP4 checkpoint has no {key}")
                _take_over(name, module, read_mxfp4_experts)
        forbid_saving(model)
        return model


def _stores_gate_and_up_together(files: Iterable[str]) -> bool:
    for file in filter(lambda name: str(name).endswith(".safetensors"), files):
        with safe_open(file, "pt") as tensors:
            if any(name.endswith("gate_up_proj_scale_inv") for name in tensors.offset_keys()):
                return True
    return False


def _take_over(name: str, module: nn.Module, read: Callable[[Any], QuantizedExperts]) -> None:
    with on_behalf_of(name):
        require_own_weights(module)
        replace_weights(module, read(module))


def _refuse_offloading(device_map: Any) -> None:
    places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise NotImplementedError(
            "moekit cannot run quantised experts that are offloaded: the device map must name GPUs alone, "
            f"or the CPU alone, got {sorted(places)}"
        )
