"""Runs and times training steps."""

import os
import resource
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from moekit.train_bench._data import MockData
from moekit.train_bench._ranks import Ranks
from moekit.train_bench._recipe import Recipe


class Step(NamedTuple):
    # Of the slowest rank.
    seconds: float
    loss: float
    lengths: list[int]


def train(model: nn.Module, recipe: Recipe, data: MockData, ranks: Ranks) -> Iterator[Step]:
    """A step is the forward and backward passes of a global batch, and the optimizer's update."""
    settings = recipe.optimizer
    optimizer = getattr(torch.optim, settings.name)(
        [tensor for tensor in model.parameters() if tensor.requires_grad],
        lr=settings.lr,
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    model = ranks.distribute(model)
    if ranks.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(ranks.device)
    own_batches = range(ranks.rank, recipe.global_batch // recipe.local_batch, ranks.size)
    for step in range(recipe.steps):
        lengths = data.lengths(step)
        # A document's last token predicts nothing.
        predicted = sum(lengths) - len(lengths)
        batches = [data.batch(step, index, ranks.device) for index in own_batches]
        loss = torch.zeros((), device=ranks.device)
        # This waits for the device, and for the other ranks.
        ranks.total(loss.item())
        start = time.perf_counter()
        for batch in batches:
            with ranks.accumulating(model, is_last=batch is batches[-1]):
                part = model(batch) / predicted
                part.backward()
            loss += part.detach()
        optimizer.step()
        optimizer.zero_grad()
        own_loss = loss.item()
        yield Step(ranks.largest(time.perf_counter() - start), ranks.total(own_loss), lengths)


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory_bytes(device: torch.device) -> int:
    """PyTorch's allocations on a GPU, or the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
