"""Runs and times training steps."""

import os
import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moekit.train_bench._data import Batch, MockData
from moekit.train_bench._distribute import Share, distribute
from moekit.train_bench._job import Job
from moekit.train_bench._layout import Layout
from moekit.train_bench._pipeline import Pipeline
from moekit.train_bench._ranks import Ranks
from moekit.train_bench._recipe import Optimizer


class Step(NamedTuple):
    # Of the slowest rank.
    seconds: float
    loss: float
    lengths: list[int]


def train(job: Job, layout: Layout, ranks: Ranks) -> Iterator[Step]:
    """A step is the forward and backward passes of a global batch, and the optimizer's update."""
    recipe, device = job.recipe, ranks.device
    data = MockData(recipe, job.config.fields["vocab_size"])
    share = distribute(job.model, layout, recipe, device)
    optimizer = _optimizer(share, recipe.optimizer)
    if layout.cluster.pp > 1:
        passes = Pipeline(share, layout, recipe, job.model.lm_head.in_features, device).run
    else:
        passes = partial(_accumulate, share.stages[0])
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    size = layout.rows_at_once(recipe)
    own_rows = [
        range(first, first + size)
        for local in range(share.dp_rank, recipe.global_batch // recipe.local_batch, layout.dp)
        for first in range(local * recipe.local_batch, (local + 1) * recipe.local_batch, size)
    ]
    for step in range(recipe.steps):
        lengths = data.lengths(step)
        # A document's last token predicts nothing.
        predicted = sum(lengths) - len(lengths)
        batches = [data.batch(step, rows, device) for rows in own_rows]
        # This waits for the device, and for the other ranks.
        ranks.total(torch.zeros((), device=device).item())
        start = time.perf_counter()
        loss = passes(batches, predicted)
        optimizer.step()
        optimizer.zero_grad()
        own_loss = loss.item()
        yield Step(ranks.largest(time.perf_counter() - start), ranks.total(own_loss), lengths)


def _accumulate(model: Any, batches: list[Batch], predicted: int) -> Tensor:
    """Both passes of a step's local batches. Returns this rank's term of the loss."""
    parts = []
    for batch in batches:
        # DDP exchanges gradients in the last pass alone. FSDP2 does in each, so as to keep only its shard.
        waits = isinstance(model, DistributedDataParallel) and batch is not batches[-1]
        with model.no_sync() if waits else nullcontext():
            part = model(batch) / predicted
            part.backward()
        parts.append(part.detach())
    return torch.cat(parts).sum()


def _optimizer(share: Share, settings: Optimizer) -> torch.optim.Optimizer:
    # One fused update takes the tensors of one mesh. With adapters, a rank may have none at all.
    by_mesh: dict[object, list[Tensor]] = defaultdict(list, {None: []})
    for tensor in nn.ModuleList(share.stages.values()).parameters():
        if tensor.requires_grad:
            by_mesh[getattr(tensor, "device_mesh", None)].append(tensor)
    optimizer: torch.optim.Optimizer = getattr(torch.optim, settings.name)(
        [{"params": tensors} for tensors in by_mesh.values()],
        lr=settings.lr,
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    return optimizer


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory_bytes(device: torch.device) -> int:
    """PyTorch's allocations on a GPU, or the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
