"""Switches a loaded model to moekit, and quantises its experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from moekit._quantize import quantize
from moekit._quantized_experts import QuantizedExperts, check_input_format
from moekit._storage import on_behalf_of
from moekit._transformers.calibration import STATIC_RANGES, Observer, observe
from moekit._transformers.layers import Layer, layers_of
from moekit._transformers.rearranged import rearranged_blocks, restore_block
from moekit._transformers.stored import holds_fp8_or_fp4, read_fp8_experts
from moekit._transformers.weights import (
    forbid_saving,
    is_batch_invariant,
    is_interleaved,
    plain_weights,
    quantized_weights,
    replace_weights,
    require_own_weights,
    set_batch_invariant,
)


def patch(
    model: nn.Module,
    format: str | None = None,
    *,
    input_format: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    calibrate: Callable[[], object] | None = None,
    batch_invariant: bool | None = None,
) -> int:
    """Makes every MoE layer of a transformers model run on moekit, and returns how many it changed.

    If moekit cannot run some layer, this raises NotImplementedError and changes nothing.

    Args:
        model: Its plain weights and their names stay as they are, unless `format` is given.
        format: Quantises the routed experts, and frees each layer's plain weights before the next.
        input_format: What the input of each GEMM is quantised to. By default as an FP8 checkpoint says, and
            otherwise `"plain"`. Without `format`, it applies to the layers that are quantised already.
        group_size: As for `quantize`.
        zero_points: As for `quantize`.
        calibrate: Runs the model on typical input, to set the scales of `fp8_static` and `nvfp4` inputs.
        batch_invariant: As for `fused_experts`, so for the routed experts alone. None leaves it as it is.
    """
    with on_behalf_of("patch"):
        if format is None and (group_size is not None or zero_points or calibrate is not None):
            raise ValueError("group_size, zero_points and calibrate need a format")
        restored = _restore(model, format, input_format)
    layers = list(layers_of("model", model))
    with on_behalf_of("patch"):
        if format is not None:
            options = {"group_size": group_size, "zero_points": zero_points}
            _quantize(model, layers, format, input_format or "plain", options, calibrate)
            _set_invariance(layers, batch_invariant)
            return len(layers)
        changed = {layer.path for layer in layers if layer.switch} | _take_quantized(
            model, layers, input_format
        )
        _switch(layers)
        return len(restored | changed | _set_invariance(layers, batch_invariant))


def _restore(model: nn.Module, format: str | None, input_format: str | None) -> set[str]:
    """Returns the paths of the layers that it changed."""
    blocks = rearranged_blocks(model) if hasattr(model, "config") else []
    for path in blocks:
        if format is not None:
            raise ValueError(f"model.{path}.experts: its weights are quantised already")
        check_input_format("mxfp4", input_format or "plain")
        restore_block(model, path)
    return {f"model.{path}.experts" for path in blocks}


def _set_invariance(layers: list[Layer], wanted: bool | None) -> set[str]:
    """Returns the paths of the layers that it changed."""
    if wanted is None:
        return set()
    changed = {layer.path for layer in layers if is_batch_invariant(layer.experts) != wanted}
    for layer in layers:
        set_batch_invariant(layer.experts, wanted)
    return changed


def _switch(layers: list[Layer]) -> None:
    for layer in layers:
        if layer.switch:
            layer.switch()


def _is_quantized(layer: Layer) -> bool:
    return holds_fp8_or_fp4(layer.experts) or quantized_weights(layer.experts) is not None


def _quantize(
    model: nn.Module,
    layers: list[Layer],
    format: str,
    input_format: str,
    options: dict[str, Any],
    calibrate: Callable[[], object] | None,
) -> None:
    def rounded(layer: Layer, weights: tuple[Any, Tensor]) -> Any:
        layout = {"transposed": layer.transposed, "interleaved": is_interleaved(layer.experts)}
        return quantize(weights, format, **layout, **options)

    check_input_format(format, input_format)
    if (input_format in STATIC_RANGES) != (calibrate is not None):
        raise ValueError(f"input_format {input_format} {'takes no' if calibrate else 'needs'} calibrate")
    for layer in layers:
        with on_behalf_of(layer.path):
            if _is_quantized(layer):
                raise ValueError("its weights are quantised already")
            require_own_weights(layer.experts)
            # Tries the options, at no cost.
            rounded(layer, _on_meta(plain_weights(layer.experts)))

    _switch(layers)
    inputs: dict[str, list[Any]] = {layer.path: [] for layer in layers}
    if calibrate is not None:
        observers = {layer.experts: Observer(layer.experts, layer.transposed) for layer in layers}
        observe(observers, calibrate)
        for layer in layers:
            with on_behalf_of(layer.path):
                inputs[layer.path] = observers[layer.experts].transforms(input_format)
    for layer in layers:
        with on_behalf_of(layer.path):
            w_gate_up, w_down = rounded(layer, plain_weights(layer.experts))
        replace_weights(layer.experts, QuantizedExperts(w_gate_up, w_down, input_format, *inputs[layer.path]))
        if layer is layers[0]:
            forbid_saving(model)


def _on_meta(weights: Any) -> Any:
    return tuple(map(_on_meta, weights)) if isinstance(weights, tuple) else weights.to("meta")


def _take_quantized(model: nn.Module, layers: list[Layer], input_format: str | None) -> set[str]:
    """Returns the paths of the layers that it changed."""
    layers = list(filter(_is_quantized, layers))
    if input_format not in (None, "plain") and not layers:
        raise ValueError(f"input_format {input_format} needs a format, or experts that are quantised already")
    for layer in layers:
        with on_behalf_of(layer.path):
            require_own_weights(layer.experts)
    changed: set[str] = set()
    for layer in layers:
        with on_behalf_of(layer.path):
            held = quantized_weights(layer.experts)
            weights = held or read_fp8_experts(layer.experts)
            if input_format not in (None, weights.input_format):
                if input_format in STATIC_RANGES:
                    raise ValueError(f"input_format {input_format} needs scales, which these weights lack")
                w_gate_up = weights.up if weights.gate is None else (weights.gate, weights.up)
                weights = QuantizedExperts(w_gate_up, weights.down, input_format or "plain")
        if weights is not held:
            if not changed:
                forbid_saving(model)
            replace_weights(layer.experts, weights)
            changed.add(layer.path)
    return changed
