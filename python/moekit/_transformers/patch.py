"""Switches a loaded model to moekit, including the families that ignore `experts_implementation`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from moekit._transformers.activation import activation_of
from moekit._transformers.interface import NAME, require_supported, run_experts


def patch(model: nn.Module) -> int:
    """Makes every MoE layer of a transformers model run on moekit, and returns how many it changed.

    The weights and their names stay as they are. If moekit cannot run some layer, this raises
    NotImplementedError and changes nothing.
    """
    changes = list(_changes("model", model))
    for change in changes:
        change()
    return len(changes)


def _changes(path: str, module: Any) -> Iterator[Callable[[], None]]:
    if hasattr(module, "has_gate") and hasattr(module, "config"):
        require_supported(module)
        if module.config._experts_implementation != NAME:
            yield partial(setattr, module.config, "_experts_implementation", NAME)
    elif forward := _replacement_for(module):
        require_supported(module.experts if forward is _llama4_block else module)
        # With a device map, Accelerate's wrapper is the forward, and calls this one.
        slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        if getattr(getattr(module, slot), "func", None) is not forward:
            yield partial(setattr, module, slot, partial(forward, module))
    elif path.endswith(".experts") or type(module).__name__ == "JetMoeParallelExperts":
        raise NotImplementedError(
            f"patch: moekit does not know the layout of {path}, a {type(module).__name__}"
        )
    else:
        for name, child in module.named_children():
            yield from _changes(f"{path}.{name}", child)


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
    experts = block.experts
    routed = run_experts(
        x,
        experts.gate_up_proj,
        experts.down_proj,
        ids,
        weights,
        activation_of(experts),
        transposed=True,
        weight_on_input=True,
    )
    return routed + block.shared_expert(x), logits


def _longcat_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    routed = experts.num_routed_experts
    # gate_up_proj also has unused entries for the identity experts.
    return run_experts(
        hidden_states,
        experts.gate_up_proj[:routed],
        experts.down_proj,
        top_k_index,
        top_k_weights,
        activation_of(experts),
        identity_ids=range(routed, experts.total_experts),
    )


def _step_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return run_experts(
        hidden_states,
        experts.gate_up_proj,
        experts.down_proj,
        top_k_index,
        top_k_weights,
        activation_of(experts),
    )


# Later releases of transformers send LongCat and Step through the interface.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": _llama4_block,
    "LongcatFlashExperts": _longcat_experts,
    "Step3p7Experts": _step_experts,
}
