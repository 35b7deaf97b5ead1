"""What an exchange is given: one rank's tokens, and the means to serve everyone's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.parallel._layout import Layout
from moekit.parallel._ranks import Ranks


class Call(NamedTuple):
    x: Tensor
    slots: Tensor
    """As `pack_slots` makes them."""
    layout: Layout
    ranks: Ranks
    partial_sum: Callable[[Tensor, Tensor], Tensor]
    """This rank's term for any tokens and their slots."""
    facts: dict[str, object]
    """What must be the same on every rank, or their collectives would not match."""


def pack_slots(seats: Tensor, topk_weights: Tensor) -> Tensor:
    """One fp32 message, which holds the seats exactly. A row of zeros, as padding is, takes no seat."""
    return torch.cat([(seats + 1).float(), topk_weights.float()], 1)


def unpack_slots(slots: Tensor) -> tuple[Tensor, Tensor]:
    top_k = slots.shape[1] // 2
    return slots.detach()[:, :top_k].int() - 1, slots[:, top_k:]


def check_count(subject: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{subject} must be an integer from 1 to {most}, got {value}")


def check_capacity(exchange: str, capacity: int | None) -> None:
    if capacity is not None:
        check_count(f"{exchange}: capacity", capacity, 2**22)
