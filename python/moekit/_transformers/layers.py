"""Finds a model's MoE layers, including those of the families that ignore `experts_implementation`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from moekit._transformers.interface import NAME, require_supported
from moekit._transformers.weights import run_experts


class Layer(NamedTuple):
    path: str
    experts: Any
    transposed: bool
    switch: Callable[[], None] | None
    """Makes it run on moekit, unless it does already."""


def layers_of(path: str, module: Any) -> Iterator[Layer]:
    """Raises NotImplementedError on meeting one that moekit cannot run."""
    if hasattr(module, "has_gate") and hasattr(module, "config"):
        require_supported(module)
        switch = partial(setattr, module.config, "_experts_implementation", NAME)
        switched = module.config._experts_implementation == NAME
        yield Layer(path, module, module.is_transposed, None if switched else switch)
    elif forward := _replacement_for(module):
        llama4 = forward is _llama4_block
        experts = module.experts if llama4 else module
        require_supported(experts)
        # With a device map, Accelerate's wrapper is the forward, and calls this one.
        slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        switched = getattr(getattr(module, slot), "func", None) is forward
        switch = partial(setattr, module, slot, partial(forward, module))
        yield Layer(path, experts, llama4, None if switched else switch)
    elif type(module).__name__ == "Mxfp4GptOssExperts":
        raise NotImplementedError(
            f"patch: transformers has rearranged {path} for its own MXFP4 kernels; "
            f'load the model with experts_implementation="{NAME}"'
        )
    elif path.endswith(".experts") or type(module).__name__ == "JetMoeParallelExperts":
        raise NotImplementedError(
            f"patch: moekit does not know the layout of {path}, a {type(module).__name__}"
        )
    else:
        for name, child in module.named_children():
            yield from layers_of(f"{path}.{name}", child)


def _replacement_for(module: nn.Module) -> Callable[..., Any] | None:
    # PEFT gives a module a subclass of its own.
    return next(
        (_FORWARDS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _FORWARDS), None
    )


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


def _step_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return run_experts(experts, hidden_states, top_k_index, top_k_weights)


# Later releases of transformers send LongCat and Step through the interface.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": _llama4_block,
    "LongcatFlashExperts": _longcat_experts,
    "Step3p7Experts": _step_experts,
}
