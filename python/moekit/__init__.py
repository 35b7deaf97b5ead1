"""Mixture-of-experts layers for PyTorch, on NVIDIA GPUs and CPUs."""

from moekit import _core, trace
from moekit._experts import Explanation, explain, fused_experts, last_kernel
from moekit._flops import flops
from moekit._input_transform import InputTransform
from moekit._moe import MoE
from moekit._quantize import quantize
from moekit._quantized_weight import QuantizedWeight
from moekit._routing import route
from moekit._sort import SortedSlots, sort_by_expert
from moekit._transformers import interface as _transformers_interface
from moekit._transformers.patch import patch

__version__ = _core.version
__all__ = [
    "Explanation",
    "InputTransform",
    "MoE",
    "QuantizedWeight",
    "SortedSlots",
    "explain",
    "flops",
    "fused_experts",
    "last_kernel",
    "patch",
    "quantize",
    "route",
    "sort_by_expert",
    "trace",
]

_transformers_interface.register()
