"""What each of vLLM's quantisation methods leaves in a layer once its checkpoint is loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moekit import _core
from moekit._storage import Tensors

# One projection's parameters, by their names after `w13_` or `w2_`.
Loaded = dict[str, Tensor]


@dataclass(frozen=True)
class Scheme:
    format: str
    read: Callable[[Loaded], Tensors]
    """Gives them as QuantizedWeight takes them, with gate and up still in one."""
    block: tuple[int, int] | None = None
    input_format: str = "plain"


def scheme_of(method: Any, layer: Any) -> Scheme | None:
    """None for plain weights. A subclass may compute something else, so the method's exact class decides."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return None
        case "Fp8MoEMethod":
            return _fp8(method.moe_block_shape, method.quant_config.activation_scheme == "static")
        case "CompressedTensorsW8A8Fp8MoEMethod" if method.weight_quant.strategy == "channel":
            return Scheme("fp8_channel", _read_floats, input_format="fp8_token")
        case "CompressedTensorsW8A8Fp8MoEMethod":
            return _fp8(method.weight_block_size, method.static_input_scales)
        case "ModelOptFp8MoEMethod":
            return _fp8(None, static=True)
        case "CompressedTensorsW8A8Mxfp8MoEMethod" | "ModelOptMxFp8FusedMoE":
            return Scheme("mxfp8", _read_floats, (1, 32))
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Scheme("mxfp4", _read_floats, (1, 32))
        case "CompressedTensorsW4A4Nvfp4MoEMethod" | "ModelOptNvFp4FusedMoE":
            return Scheme("nvfp4", _read_floats, (1, 16))
        case "CompressedTensorsWNA16MoEMethod":
            return _integers(method.num_bits, method.group_size, _read_pack_quantized, not method.symmetric)
        case "AutoGPTQMoEMethod":
            return _integers(method.quant_config.weight_bits, method.quant_config.group_size, _read_gptq)
        case "AutoAWQMoEMethod":
            return _integers(4, method.quant_config.group_size, _read_awq)
        case "MoeWNA16Method":
            config = method.quant_config
            return _integers(
                config.weight_bits, _halved_to_fit(config.group_size, layer), _read_wna16, config.has_zp
            )
        case name:
            raise NotImplementedError(f"it does not read the weights of vLLM's {name}")


def _fp8(block: list[int] | None, static: bool) -> Scheme:
    if block is None:
        return Scheme("fp8_tensor", _read_floats, input_format="fp8_static" if static else "fp8_token")
    # vLLM makes the blocks smaller where a shard would cut them. Inputs are scaled by 128 or not at all.
    input_format = "fp8_static" if static else "fp8_block" if block[1] == 128 else "plain"
    return Scheme("fp8", _read_floats, (block[0], block[1]), input_format)


def _integers(bits: int, group: int, read: Callable[[Loaded], Tensors], zero_points: bool = False) -> Scheme:
    block = (1, _core.whole if group == -1 else group)
    if bits == 4:
        return Scheme("int4", read, block)
    if bits != 8 or zero_points:
        raise NotImplementedError(f"it has no {bits}-bit integers" + " with zero points" * zero_points)

    def read_signed(loaded: Loaded) -> Tensors:
        stored = read(loaded)
        return stored._replace(values=(stored.values ^ 128).view(torch.int8))

    return Scheme("int8", read_signed, block)


def _halved_to_fit(group: int, layer: Any) -> int:
    """MoeWNA16Method repeats the scales until a shard holds whole groups."""
    return math.gcd(group, layer.moe_config.intermediate_size_per_partition, layer.moe_config.hidden_dim)


def _read_floats(loaded: Loaded) -> Tensors:
    values = loaded.get("weight_packed", loaded.get("weight"))
    assert values is not None
    whole = loaded.get("weight_scale_2")
    if "weight_global_scale" in loaded:
        whole = 1 / loaded["weight_global_scale"]
    return Tensors(values, loaded.get("weight_scale_inv", loaded.get("weight_scale")), None, whole)


def _read_pack_quantized(loaded: Loaded) -> Tensors:
    zeros = loaded.get("weight_zero_point")
    if zeros is not None:
        zeros = _nibbles(_bytes(zeros.mT)).mT
    return Tensors(_bytes(loaded["weight_packed"]), loaded["weight_scale"], zeros, None)


def _read_gptq(loaded: Loaded) -> Tensors:
    """This method takes only symmetric checkpoints."""
    return Tensors(_bytes(loaded["qweight"].mT), loaded["scales"].mT, None, None)


def _read_awq(loaded: Loaded) -> Tensors:
    def codes(words: Tensor) -> Tensor:
        """A word holds the even outputs of eight, and then the odd ones."""
        return torch.unflatten(_nibbles(_bytes(words)), -1, (-1, 2, 4)).mT.flatten(-3).mT

    values = torch.stack([c[:, ::2] | c[:, 1::2] << 4 for c in map(codes, loaded["qweight"])])
    return Tensors(values, loaded["scales"].mT, codes(loaded["qzeros"]), None)


def _read_wna16(loaded: Loaded) -> Tensors:
    zeros = loaded.get("qzeros")
    zeros = _nibbles(zeros.mT).mT if zeros is not None and zeros.numel() else None
    return Tensors(loaded["qweight"], loaded["scales"], zeros, None)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
