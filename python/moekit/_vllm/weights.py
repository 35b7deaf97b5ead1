"""Turns a loaded layer's quantised parameters into moekit's."""

from typing import Any

from torch import Tensor, nn

from moekit._input_transform import InputTransform
from moekit._quantized_experts import QuantizedExperts
from moekit._quantized_weight import QuantizedWeight
from moekit._storage import Tensors
from moekit._vllm.activation import is_interleaved
from moekit._vllm.schemes import Loaded, Scheme


def convert(layer: Any, scheme: Scheme) -> QuantizedExperts:
    """The result's tensors take the place of the loaded ones, as parameters of the layer.

    vLLM moves experts between ranks, and reloads them, by writing into those parameters.
    """
    gate_up, gate_up_input = _projection(layer, "w13_", scheme)
    (down,), down_input = _projection(layer, "w2_", scheme)
    w_gate_up = gate_up[0] if len(gate_up) == 1 else (gate_up[0], gate_up[1])
    experts = QuantizedExperts(w_gate_up, down, scheme.input_format, gate_up_input, down_input)
    for part_name, part in experts.named_children():
        for name, tensor in list(part.named_buffers()):
            part._buffers[name] = parameter = nn.Parameter(tensor, requires_grad=False)
            layer.register_parameter(f"moekit_{part_name}_{name}", parameter)
    return experts


def _projection(
    layer: Any, prefix: str, scheme: Scheme
) -> tuple[list[QuantizedWeight], InputTransform | None]:
    loaded = _take(layer, prefix)
    parts = [scheme.read(loaded)]
    if prefix == "w13_" and layer.moe_config.is_act_and_mul:
        parts = [_half(parts[0], index, is_interleaved(layer.moe_config)) for index in range(2)]
    weights = [_weight(part, scheme) for part in parts]
    # Dummy weights have scales of either sign, which round alike.
    static = scheme.input_format == "fp8_static"
    return weights, InputTransform(scale=loaded["input_scale"].abs()) if static else None


def _take(layer: Any, prefix: str) -> Loaded:
    """Removes a projection's parameters from the layer."""
    # A reload may bring the shape, which nothing reads, after the layer is converted.
    kept = (prefix + "bias", prefix + "weight_shape")
    names = [name for name in layer._parameters if name.startswith(prefix) and name not in kept]
    return {name.removeprefix(prefix): layer._parameters.pop(name).data for name in names}


def _half(stored: Tensors, index: int, interleaved: bool) -> Tensors:
    """Every tensor of gate and up has the two along its second dimension."""
    return stored.map(lambda tensor: tensor[:, index::2] if interleaved else tensor.chunk(2, 1)[index])


def _weight(stored: Tensors, scheme: Scheme) -> QuantizedWeight:
    values, scales, zero_points, global_scales = stored.map(Tensor.contiguous)
    assert scales is not None
    return QuantizedWeight(
        values,
        scales,
        scheme.format,
        block=scheme.block,
        zero_points=zero_points,
        global_scales=None if global_scales is None else global_scales.flatten(),
    )
