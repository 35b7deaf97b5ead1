"""The method of a layer that moekit runs."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from moekit._experts import explain, fused_experts, last_kernel
from moekit._quantized_experts import QuantizedExperts
from moekit._vllm.activation import activation_of, is_interleaved
from moekit._vllm.log import log_kernel, log_plan
from moekit._vllm.refusals import refusing
from moekit._vllm.schemes import Scheme, scheme_of
from moekit._vllm.weights import convert


class MoekitExperts:
    """Stands for moekit in vLLM's list of the back ends that a model uses."""


class MoekitMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Goes in front of one of vLLM's methods, which still makes the parameters and loads them.

    It has no `moe_kernel`, so vLLM's runner does all communication between ranks, and the shared experts.
    """

    is_monolithic = False
    supports_eplb = True
    accepts_quantized_input = False
    skip_forward_padding = False
    has_unpadded_output = False

    def start(self, scheme: Scheme | None) -> None:
        self.experts_cls = MoekitExperts
        self.supports_pre_processed_weights = scheme is None
        self._scheme = scheme
        self._quantized: QuantizedExperts | None = None
        self._activation = activation_of(self.moe)
        self._interleaved = is_interleaved(self.moe)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._first_expert: int | None = None
        # The loader of gpt-oss cuts its shards between MXFP4's blocks, so they are of unequal widths.
        self._pads = self._interleaved and "mxfp4" in getattr(self, "weight_dtype", "")
        if scheme is None:
            return
        if direct_reload_enabled():
            raise NotImplementedError("quantised experts need VLLM_RELOAD_MODE=layerwise")
        rows, inputs = scheme.block or (1, 1)
        if self._interleaved and rows > 1:
            raise NotImplementedError("interleaved gate and up rows must not share their scales")
        inter = self.moe.intermediate_size_per_partition
        if self.moe.tp_size > 1 and inputs < self.moe.intermediate_size and inter % inputs and not self._pads:
            raise NotImplementedError(
                f"a shard of width {inter} cuts the {scheme.format} blocks of {inputs}; "
                "use --enable-expert-parallel or fewer shards"
            )

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        step = 32 if self._pads else 1
        return hidden_size, -(-intermediate_size_per_partition // step) * step

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        with refusing(layer):
            for bias in (getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)):
                if bias is not None:
                    bias.data = bias.data.to(self.moe.in_dtype)
            if self._scheme is not None:
                converted = convert(layer, self._scheme)
                # After a reload, vLLM copies the new parameters into the first ones, which its graphs read.
                self._quantized = self._quantized or converted
            self._first_expert = _first_expert(layer.expert_map_manager.expert_map)
            self._log_plan(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if self._first_expert is None:
            # The id of a padding token is -1.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        y = fused_experts(x, topk_ids=topk_ids, topk_weights=topk_weights, **self._arguments(layer))
        if not torch.compiler.is_compiling():
            log_kernel(last_kernel())
        return y

    def _arguments(self, layer: Any) -> dict[str, Any]:
        arguments = {
            "activation": self._activation,
            "b_gate_up": getattr(layer, "w13_bias", None),
            "b_down": getattr(layer, "w2_bias", None),
            "interleaved": self._interleaved,
            "first_expert": self._first_expert or 0,
            "weight_on_input": layer.apply_router_weight_on_input,
            "batch_invariant": self._batch_invariant,
        }
        if (experts := self._quantized) is None:
            return arguments | {"w_gate_up": layer.w13_weight, "w_down": layer.w2_weight}
        return arguments | {
            "w_gate_up": experts.up if experts.gate is None else (experts.gate, experts.up),
            "w_down": experts.down,
            "input_format": experts.input_format,
            "gate_up_input": experts.gate_up_input,
            "down_input": experts.down_input,
        }

    def _log_plan(self, layer: Any) -> None:
        """Also raises, while the model loads, if no kernel takes the layer."""
        arguments = self._arguments(layer)
        device = arguments["w_down"].device
        kernels = []
        for tokens in (1, self.moe.max_num_tokens):
            slots = (tokens, self.moe.experts_per_token)
            plan = explain(
                torch.empty(tokens, self.moe.hidden_dim, dtype=self.moe.in_dtype, device=device),
                topk_ids=torch.empty(slots, dtype=torch.int32, device=device),
                topk_weights=torch.empty(slots, dtype=torch.float32, device=device),
                **arguments,
            )
            kernels.append((tokens, plan.kernel))
        log_plan(plan.layer, tuple(kernels))


def adopt(method: Any, layer: Any) -> MoekitMethod:
    scheme = scheme_of(method, layer)
    method.__class__ = _in_front_of(method.__class__)
    assert isinstance(method, MoekitMethod)
    method.start(scheme)
    return method


@cache
def _in_front_of(base: type) -> type:
    # vLLM's weight loaders tell the layouts apart by the name of this class.
    return type(base.__name__, (MoekitMethod, base), {})


def _first_expert(expert_map: Tensor | None) -> int | None:
    """The id of this rank's first expert, or None if its ids are not consecutive and so need looking up."""
    if expert_map is None:
        return 0
    offsets = {expert - local for expert, local in enumerate(expert_map.tolist()) if local >= 0}
    return offsets.pop() if len(offsets) == 1 else None
