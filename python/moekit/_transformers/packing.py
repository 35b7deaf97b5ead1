"""Takes a packed row through a transformers model.

The row travels to each decoder layer as a keyword argument. Blocks that get no such arguments find it in
an attribute, for as long as their layer runs.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from moekit._packed_row import PackedRow
from moekit._transformers.weights import PACKED_ROW

# The packages whose kernels keep documents apart, by the end of a mixer's class name.
_KERNELS = {"GatedDeltaNet": ("causal_conv1d", "fla"), "Mamba2Mixer": ("causal_conv1d", "mamba_ssm")}
_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# They compress or pool keys across the row.
_UNSUPPORTED = ("deepseek_v4", "minimax_m3_vl_text")
# Each model's own code decides whether its attention sees the boundaries. These are known to.
CHECKED = frozenset(
    """
    deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5_moe gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss
    granitemoe kimi_linear llama4_text longcat_flash minimax_m2 mistral4 mixtral nemotron_h olmoe phimoe
    qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen3_vl_moe_text step3p5
    """.split()  # noqa: SIM905
)


def packed_arguments(model: Any, row: PackedRow) -> dict[str, Any]:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "get_decoder"):
        raise TypeError(f"inputs_for: model must be a transformers model, got {type(model).__name__}")
    decoder = model.get_decoder()
    _require_chunks_by_document(decoder.config, row)
    if "_moekit_is_hybrid" not in decoder.__dict__:
        decoder._moekit_is_hybrid = _add_hooks(decoder)
    arguments = {
        PACKED_ROW: row,
        "position_ids": row.position_ids,
        # For the router's loss alone: the decoder's hook takes it away.
        "attention_mask": row.mask,
        "use_cache": False,
        "cu_seq_lens_q": row.offsets,
        "cu_seq_lens_k": row.offsets,
        "max_length_q": row.max_seqlen,
        "max_length_k": row.max_seqlen,
    }
    if decoder._moekit_is_hybrid:
        arguments["seq_idx"] = row.seq_idx
    return arguments


def _require_chunks_by_document(config: Any, row: PackedRow) -> None:
    chunk = getattr(config, "attention_chunk_size", None)
    if chunk and row.tokens > chunk and not hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        raise NotImplementedError(
            "inputs_for: this release of transformers counts attention chunks from the start of the row, so "
            f"a row may have at most {chunk} tokens, got {row.tokens}"
        )


def _add_hooks(decoder: Any) -> bool:
    """Returns whether the model has state-space or linear-attention layers."""
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    reached = layers and all(map(_takes_any_keyword, layers))
    if not reached or decoder.config.model_type in _UNSUPPORTED:
        raise NotImplementedError(
            f"inputs_for: moekit cannot keep documents apart in {type(decoder).__name__}"
        )
    if decoder.config.model_type not in CHECKED:
        warnings.warn(
            f"inputs_for: moekit has not checked that {decoder.config.model_type} keeps documents apart; "
            "compare a row's loss with that of its documents alone",
            stacklevel=4,
        )
    decoder.register_forward_pre_hook(_replace_mask, with_kwargs=True)
    mixers = [child for layer in layers for child in layer.children() if _is_recurrent(child)]
    for mixer in mixers:
        mixer.forward = partial(_run_recurrent, mixer, mixer.forward)
        mixer.__dict__[PACKED_ROW] = None
    for layer in layers:
        layer.register_forward_pre_hook(_enter, with_kwargs=True)
        layer.register_forward_hook(_leave, always_call=True)
    return bool(mixers)


def _takes_any_keyword(layer: nn.Module) -> bool:
    parameters = inspect.signature(layer.forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_recurrent(block: nn.Module) -> bool:
    return any(
        isinstance(module, nn.Conv1d) or "LightningAttention" in type(module).__name__
        for module in block.modules()
    )


def _replace_mask(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """transformers finds the documents from the positions, but only if there is no mask."""
    if (row := kwargs.get(PACKED_ROW)) is None:
        return None
    masks = None
    # In transformers 5.17, gpt-oss makes its masks without the positions.
    if decoder.config.model_type == "gpt_oss":
        like_inputs = row.mask.new_empty((1, row.tokens, 0), dtype=decoder.dtype)
        arguments = (decoder.config, like_inputs, None, None, row.position_ids)
        masks = {
            "full_attention": masking_utils.create_causal_mask(*arguments),
            "sliding_attention": masking_utils.create_sliding_window_causal_mask(*arguments),
        }
    return args, kwargs | {"attention_mask": masks}


def _show(layer: nn.Module, row: PackedRow | None) -> None:
    layer.__dict__[PACKED_ROW] = row
    for module in layer.modules():
        holds_experts = "down_proj" in module._parameters or "quantized" in module._modules
        if holds_experts or PACKED_ROW in module.__dict__:
            module.__dict__[PACKED_ROW] = row


def _enter(layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    if (row := kwargs.get(PACKED_ROW)) is None:
        return
    _show(layer, row)
    checkpoint = getattr(layer, "_gradient_checkpointing_func", None)
    if checkpoint is not None and getattr(checkpoint, "func", None) is not _checkpoint:
        layer._gradient_checkpointing_func = partial(_checkpoint, layer, checkpoint)


def _leave(layer: nn.Module, _args: Any, _output: Any) -> None:
    if layer.__dict__.get(PACKED_ROW) is not None:
        _show(layer, None)


def _checkpoint(layer: nn.Module, checkpoint: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """A recomputation may bypass the layer's hooks, and may come after other rows have gone through."""
    row = layer.__dict__.get(PACKED_ROW)

    def with_row(*inputs: Any, **options: Any) -> Any:
        _show(layer, row)
        try:
            return forward(*inputs, **options)
        finally:
            _show(layer, None)

    return checkpoint(forward if row is None else with_row, *args, **kwargs)


def _run_recurrent(mixer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    row = mixer.__dict__[PACKED_ROW]
    if row is None or _kernels_keep_documents_apart(mixer, row.mask.device):
        return forward(*args, **kwargs)
    # transformers' plain PyTorch code would carry the state across a boundary.
    options = {name: value for name, value in kwargs.items() if name not in _BOUNDARIES}
    hidden_states = args[0] if args else options.pop("hidden_states")
    outputs = [forward(document, *args[1:], **options) for document in hidden_states.split(row._spans(), 1)]
    if not isinstance(outputs[0], Tensor):
        raise NotImplementedError(f"moekit cannot keep documents apart in {type(mixer).__name__}")
    return torch.cat(outputs, 1)


def _kernels_keep_documents_apart(mixer: nn.Module, device: torch.device) -> bool:
    return device.type == "cuda" and any(
        type(mixer).__name__.endswith(ending) and all(map(_imports, packages))
        for ending, packages in _KERNELS.items()
    )


@cache
def _imports(package: str) -> bool:
    try:
        import_module(package)
    except Exception:  # transformers does without a package that fails in any way.
        return False
    return True
