"""Finds a model's MoE layers, including those of the families that ignore `experts_implementation`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit._transformers.interface import NAME, require_supported
from moekit._transformers.own_layouts import entry_for
from moekit._transformers.rearranged import REARRANGED
from moekit._transformers.weights import plain_weights, quantized_weights, run_experts


class Layer(NamedTuple):
    path: str
    experts: Any
    transposed: bool
    switch: Callable[[], None] | None
    """Makes it run on moekit, unless it does already."""

    @property
    def down(self) -> Any:
        """A tensor or a QuantizedWeight."""
        quantized = quantized_weights(self.experts)
        return plain_weights(self.experts)[1] if quantized is None else quantized.down

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The experts, the rows of gate and up, hidden and inter."""
        down = self.down
        experts, hidden, inter = down.shape
        if isinstance(down, Tensor) and self.transposed:
            hidden, inter = inter, hidden
        elif isinstance(down, Tensor) and down.dtype in (torch.int8, torch.uint8):
            inter *= 2
        return experts, inter * (2 if getattr(self.experts, "has_gate", True) else 1), hidden, inter


def layers_of(path: str, module: Any) -> Iterator[Layer]:
    """Raises NotImplementedError on meeting one that moekit cannot run."""
    if hasattr(module, "has_gate") and hasattr(module, "config"):
        require_supported(module)
        switch = partial(setattr, module.config, "_experts_implementation", NAME)
        switched = module.config._experts_implementation == NAME
        yield Layer(path, module, module.is_transposed, None if switched else switch)
    elif forward := entry_for(module, _FORWARDS):
        experts = module.experts if forward is _llama4_block else module
        require_supported(experts)
        # With a device map, Accelerate's wrapper is the forward, and calls this one.
        slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        switched = getattr(getattr(module, slot), "func", None) is forward
        switch = partial(setattr, module, slot, partial(forward, module))
        yield Layer(path, experts, forward in (_llama4_block, _aria_experts), None if switched else switch)
    elif type(module).__name__ == REARRANGED:
        raise NotImplementedError(
            f"{path} is laid out for transformers' own MXFP4 kernels: call moekit.patch on the whole loaded "
            f'model first, or load the model with experts_implementation="{NAME}"'
        )
    elif reason := entry_for(module, _REFUSED):
        raise NotImplementedError(f"moekit cannot run {path}, a {type(module).__name__}: {reason}")
    # JetMoE's attention has a mixture of projections, which stays part of the attention.
    elif path.endswith(".experts") and type(module).__name__ != "JetMoeMoA":
        raise NotImplementedError(
            f"patch: moekit does not know the layout of {path}, a {type(module).__name__}"
        )
    else:
        for name, child in module.named_children():
            yield from layers_of(f"{path}.{name}", child)


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    # The router gives every expert a score, which is zero unless it was chosen.
    weights, ids = scores.topk(block.top_k, dim=-1)
    routed = run_experts(block.experts, x, ids, weights, transposed=True, weight_on_input=True)
    return routed + block.shared_expert(x), logits


def _longcat_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    identity_ids = range(experts.num_routed_experts, experts.total_experts)
    return run_experts(experts, hidden_states, top_k_index, top_k_weights, identity_ids=identity_ids)


def _plain_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    return run_experts(experts, x, top_k_index, top_k_weights).view(hidden_states.shape)


def _aria_experts(experts: Any, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
    ids, weights = experts.route_tokens_to_experts(router_logits)
    return run_experts(experts, hidden_states, ids, weights, transposed=True)


def _jetmoe_block(block: Any, layer_input: Tensor) -> Tensor:
    x = layer_input.reshape(-1, layer_input.shape[-1])
    # The router gives its choices sorted by expert, so they are found again from the logits.
    chosen, ids = block.router(x)[-1].topk(block.router.top_k, dim=-1)
    y: Tensor = run_experts(block, x, ids, chosen.softmax(-1)) + block.bias
    return y.view(layer_input.shape)


# Later releases of transformers send LongCat, Step and Aria through the interface.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": _llama4_block,
    "LongcatFlashExperts": _longcat_experts,
    "Step3p7Experts": _plain_experts,
    "DbrxExperts": _plain_experts,
    "AriaExperts": _aria_experts,
    "JetMoeMoE": _jetmoe_block,
}
_REFUSED = {
    "DogeCDMoE": "each expert is one neuron, and not an MLP",
    "VitPoseNaiveMoe": "each expert is one linear layer, and not an MLP",
    **dict.fromkeys(
        ("SwitchTransformersExperts", "NllbMoeExperts"),
        "each expert is a module of its own, with dropout, and moekit reads weights that are stacked",
    ),
}
