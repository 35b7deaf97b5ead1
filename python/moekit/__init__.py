"""Mixture-of-experts layers for PyTorch, on NVIDIA GPUs and CPUs."""

# First, so that the binding takes PyTorch's OpenMP and does not need the system's.
import torch as _torch  # noqa: F401

from moekit import _core, trace
from moekit._experts import Explanation, explain, fused_experts, last_kernel
from moekit._flops import flops
from moekit._input_transform import InputTransform
from moekit._lora.add import add_lora
from moekit._lora.files import load_lora, save_lora
from moekit._moe import MoE, RouterOutput
from moekit._packed_row import PackedRow
from moekit._quantize import quantize
from moekit._quantized_weight import QuantizedWeight
from moekit._router_losses import load_balancing_loss, router_z_loss
from moekit._routing import route
from moekit._sort import SortedSlots, sort_by_expert
from moekit._training import Lora
from moekit._transformers import interface as _transformers_interface
from moekit._transformers.patch import patch

__version__ = _core.version
__all__ = [
    "Explanation",
    "InputTransform",
    "Lora",
    "MoE",
    "PackedRow",
    "QuantizedWeight",
    "RouterOutput",
    "SortedSlots",
    "add_lora",
    "explain",
    "flops",
    "fused_experts",
    "last_kernel",
    "load_balancing_loss",
    "load_lora",
    "patch",
    "quantize",
    "route",
    "router_z_loss",
    "save_lora",
    "sort_by_expert",
    "trace",
]

_transformers_interface.register()
