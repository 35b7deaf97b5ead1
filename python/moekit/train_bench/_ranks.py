"""The processes of a run, and how they share a step. Each holds the whole model."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    def distribute(self, model: nn.Module) -> nn.Module:
        """Its gradients are then summed over the ranks, in fp32."""
        if self.size == 1:
            return model
        shared = DistributedDataParallel(model, gradient_as_bucket_view=True)
        shared.register_comm_hook(None, _sum_in_fp32)
        return shared

    def accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
        """Only a step's last backward pass exchanges gradients."""
        if isinstance(model, DistributedDataParallel) and not is_last:
            return model.no_sync()
        return nullcontext()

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
    return int(os.environ.get("RANK", 0))


@contextmanager
def join(device_type: str | None, timeout_minutes: int) -> Iterator[Ranks]:
    """Joins the processes that torchrun started, if it did."""
    device = torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise ValueError(f"this process needs GPU {index}, and PyTorch sees {torch.cuda.device_count()}")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Ranks(0, 1, device)
        return
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=timeout_minutes)
    )
    try:
        yield Ranks(dist.get_rank(), size, device)
    finally:
        dist.destroy_process_group()


def _sum_in_fp32(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    gradients = bucket.buffer()
    work: Any = dist.all_reduce(gradients.float(), async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(
        lambda done: gradients.copy_(done.value()[0])
    )
    return summed
