"""The processes of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    size: int
    device: torch.device

    def first(self, text: str | None) -> str | None:
        """That of the first rank which has one."""
        texts = [text] * self.size
        if self.size > 1:
            dist.all_gather_object(texts, text)
        return next(filter(None, texts), None)

    def total(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.SUM)

    def largest(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def _reduce(self, value: float, operation: Any) -> float:
        if self.size == 1:
            return value
        values = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(values, operation)
        return values.item()


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def join(device_type: str | None, timeout_minutes: int, needs_group: bool) -> Iterator[Ranks]:
    """Joins the processes that torchrun started, if it did, and this one has not joined them yet."""
    device = torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise ValueError(f"this process needs GPU {index}, and PyTorch sees {torch.cuda.device_count()}")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    ranks = Ranks(world_size(), device)
    if dist.is_initialized() or not needs_group:
        yield ranks
        return
    alone: dict[str, Any] = {}
    if ranks.size == 1:
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes), **alone)
    try:
        yield ranks
    finally:
        dist.destroy_process_group()
