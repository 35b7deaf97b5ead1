"""Tensor and expert parallelism for `MoE`, on `torch.distributed`."""

from moekit.parallel._all_gather import AllGather
from moekit.parallel._all_to_all import AllToAll
from moekit.parallel._parameters import gather_parameters, reduce_gradients
from moekit.parallel._placement import Placement
from moekit.parallel._shard_model import shard

__all__ = ["AllGather", "AllToAll", "Placement", "gather_parameters", "reduce_gradients", "shard"]
