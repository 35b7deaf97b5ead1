"""Tensor and expert parallelism for `MoE` and transformers models, on `torch.distributed`."""

from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._parameters import gather_parameters, reduce_gradients
from moekit.parallel._placement import Placement
from moekit.parallel._pretrained import from_pretrained
from moekit.parallel._shard_model import shard

__all__ = [
    "AllGather",
    "AllToAll",
    "Placement",
    "from_pretrained",
    "gather_parameters",
    "reduce_gradients",
    "shard",
]
