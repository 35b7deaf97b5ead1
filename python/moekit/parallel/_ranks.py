"""A process group, and the checks that its ranks are doing the same thing."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# PyTorch has renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise ValueError("call torch.distributed.init_process_group first")
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")

    def all_gather(self, rows: Tensor) -> Tensor:
        gathered = rows.new_empty((self.size * len(rows), *rows.shape[1:]))
        _all_gather(gathered, rows.contiguous(), group=self.group)
        return gathered

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        own = rows.new_empty((len(rows) // self.size, *rows.shape[1:]))
        _reduce_scatter(own, rows.contiguous(), group=self.group)
        return own

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def require_agreement(self, facts: Mapping[str, object]) -> None:
        """If any differs, every rank raises the same error."""
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, {name: str(fact) for name, fact in facts.items()}, self.group)
        for rank, theirs in enumerate(everyone):
            for name in everyone[0] | theirs:
                first, other = everyone[0].get(name), theirs.get(name)
                if first != other:
                    raise ValueError(
                        f"the ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {other}"
                    )

    def share_counts(self, counts: Tensor, facts: Mapping[str, object]) -> list[list[int]]:
        """Each rank's `counts`, on the host. A checksum of `facts` travels with them, to be compared."""
        checksum = counts.new_full((1,), zlib.crc32(repr(facts).encode()))
        rows: list[list[int]] = self.all_gather(torch.cat([checksum, counts])[None]).tolist()
        if any(row[0] != rows[0][0] for row in rows):
            self.require_agreement(facts)
        return [row[1:] for row in rows]
