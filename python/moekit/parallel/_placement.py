"""Which experts each expert-parallel rank holds."""

import heapq
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

_MAX_EXPERTS = 4096
_MAX_REPLICAS = 4096


@dataclass(frozen=True)
class Placement:
    """The ids of the experts on each expert-parallel rank. An expert on several ranks splits its tokens."""

    held: tuple[tuple[int, ...], ...]

    def __init__(self, held: Iterable[Iterable[int]]) -> None:
        object.__setattr__(self, "held", tuple(tuple(map(operator.index, ids)) for ids in held))
        if not self.held or not all(self.held):
            raise ValueError("Placement: there must be a rank, and each rank must hold an expert")
        for rank, ids in enumerate(self.held):
            if not 0 <= min(ids) <= max(ids) < _MAX_EXPERTS:
                raise ValueError(f"Placement: rank {rank} has an id outside 0 to {_MAX_EXPERTS - 1}")
            if len(set(ids)) != len(ids):
                raise ValueError(f"Placement: rank {rank} holds an expert twice")
        if 0 in self.copies:
            raise ValueError(f"Placement: no rank holds expert {self.copies.index(0)}")

    @classmethod
    def even(cls, experts: int, ranks: int) -> "Placement":
        """Runs of consecutive experts. If they do not divide evenly, the first ranks hold one more."""
        _check_sizes(experts, ranks)
        return cls(even_runs(experts, ranks))

    @classmethod
    def from_load(cls, load: Tensor | Sequence[float], ranks: int, replicas: int = 0) -> "Placement":
        """Evens out the ranks' work. No rank holds more than `⌈(experts + replicas) / ranks⌉` experts.

        Args:
            load: `[experts]`, the tokens that chose each, as `Trace.counts` gives them.
            ranks: The number of expert-parallel ranks.
            replicas: How many further copies of hot experts to make, over all ranks.
        """
        loads = _checked_load(load)
        _check_sizes(len(loads), ranks)
        if not 0 <= replicas <= (most := min(len(loads) * (ranks - 1), _MAX_REPLICAS)):
            raise ValueError(f"Placement: replicas must be from 0 to {most}, got {replicas}")
        copies = _count_copies(loads, ranks, replicas)
        shares = [total / count for total, count in zip(loads, copies, strict=True)]
        held = _deal(shares, copies, ranks)
        for _ in range(sum(copies)):
            if not _relieve_busiest(held, shares):
                break
        return cls(sorted(ids) for ids in held)

    @property
    def experts(self) -> int:
        return 1 + max(map(max, self.held))

    @property
    def copies(self) -> tuple[int, ...]:
        """How many ranks hold each expert."""
        counts = Counter(expert for ids in self.held for expert in ids)
        return tuple(counts[expert] for expert in range(self.experts))

    def imbalance(self, load: Tensor | Sequence[float]) -> float:
        """The busiest rank's load over the mean, which is 1 at best."""
        loads, copies = _checked_load(load), self.copies
        if len(loads) != len(copies):
            raise ValueError(f"Placement: load must be [{len(copies)}], got [{len(loads)}]")
        busiest = max(sum(loads[expert] / copies[expert] for expert in ids) for ids in self.held)
        return busiest * len(self.held) / sum(loads) if busiest else 1.0


def even_runs(count: int, parts: int) -> list[range]:
    size, longer = divmod(count, parts)
    return [range(*ends) for ends in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


def _check_sizes(experts: int, ranks: int) -> None:
    if not 1 <= ranks <= experts <= _MAX_EXPERTS:
        raise ValueError(
            f"Placement: needs 1 ≤ ranks ≤ experts ≤ {_MAX_EXPERTS}, got {ranks} ranks and {experts} experts"
        )


def _checked_load(load: Tensor | Sequence[float]) -> list[float]:
    values = torch.as_tensor(load, dtype=torch.float64, device="cpu")
    if values.dim() != 1:
        raise ValueError(f"Placement: load must be [experts], got {list(values.shape)}")
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError("Placement: load must be finite and not negative")
    return values.tolist()


def _count_copies(loads: list[float], ranks: int, replicas: int) -> list[int]:
    """Each replica goes to the expert whose copies are then the busiest."""
    copies = [1] * len(loads)
    busiest = sorted((-load, expert) for expert, load in enumerate(loads))
    for _ in range(replicas):
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(busiest, (-loads[expert] / copies[expert], expert))
    return copies


def _deal(shares: list[float], copies: list[int], ranks: int) -> list[list[int]]:
    """Heaviest first, to the idlest rank with room."""
    room = -(-sum(copies) // ranks)
    held: list[list[int]] = [[] for _ in range(ranks)]
    work = [0.0] * ranks
    # Replicated experts go first, and to the emptiest ranks, so that enough ranks always have room for them.
    for expert in sorted(range(len(shares)), key=lambda expert: (copies[expert] == 1, -shares[expert])):
        free = [rank for rank in range(ranks) if len(held[rank]) < room]
        free.sort(key=lambda rank: (work[rank], len(held[rank])))
        if copies[expert] > 1:
            free.sort(key=lambda rank: len(held[rank]))
        for rank in free[: copies[expert]]:
            held[rank].append(expert)
            work[rank] += shares[expert]
    return held


def _relieve_busiest(held: list[list[int]], shares: list[float]) -> bool:
    """Makes the trade of two experts that helps the busiest rank most, if any helps it by 0.01%."""
    work = [sum(shares[expert] for expert in ids) for ids in held]
    busiest = work.index(max(work))
    share = torch.tensor(shares, dtype=torch.float64, device="cpu")
    best, trade = work[busiest] * (1 - 1e-4), None
    for rank, ids in enumerate(held):
        gives, takes = sorted({*held[busiest]} - {*ids}), sorted({*ids} - {*held[busiest]})
        if not gives or not takes:
            continue
        moved = share[gives][:, None] - share[takes]
        peak, place = torch.maximum(work[busiest] - moved, work[rank] + moved).flatten().min(0)
        if peak < best:
            give, take = divmod(int(place), len(takes))
            best, trade = float(peak), (rank, gives[give], takes[take])
    if trade is None:
        return False
    rank, given, taken = trade
    held[busiest][held[busiest].index(given)] = taken
    held[rank][held[rank].index(taken)] = given
    return True
