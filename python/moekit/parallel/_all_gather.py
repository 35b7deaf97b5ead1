"""The exchange in which every rank sees every token."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moekit.parallel._call import Call, check_capacity
from moekit.parallel._ranks import Ranks
from moekit.parallel._transfer import Arrival, start


@dataclass(frozen=True, kw_only=True)
class AllGather:
    """All-gathers the tokens, and reduce-scatters the ranks' terms.

    Args:
        capacity: Pads every rank to this many tokens, so that the host never waits for their counts.
        reduce_dtype: The type in which outputs and the tokens' gradients are summed; by default that of `x`.
    """

    capacity: int | None = None
    reduce_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_capacity("AllGather", self.capacity)
        if self.reduce_dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"AllGather: reduce_dtype must be fp32 or bf16, got {self.reduce_dtype}")

    def _run(self, call: Call) -> Tensor:
        tokens, rows = len(call.x), self.capacity
        if rows is None:
            counts = call.ranks.share_counts(torch.full((1,), tokens, device=call.x.device), call.facts)
            rows = max(1, *(count for (count,) in counts))
        elif tokens > rows:
            raise ValueError(f"AllGather: this rank has {tokens} tokens, and the capacity is {rows}")
        gather = partial(_gather, call.ranks, rows)
        add_up = partial(_add_up, call.ranks, tokens, self.reduce_dtype)
        x = start(call.x, gather, add_up)()
        slots = start(call.slots, gather, partial(_add_up, call.ranks, tokens, None))()
        return start(call.partial_sum(x, slots), add_up, gather)()


def _gather(ranks: Ranks, rows: int, own: Tensor) -> Arrival:
    gathered = ranks.all_gather(own if len(own) == rows else pad(own, (0, 0, 0, rows - len(own))))
    return lambda: gathered


def _add_up(ranks: Ranks, tokens: int, dtype: torch.dtype | None, terms: Tensor) -> Arrival:
    sums = ranks.reduce_scatter(terms.to(dtype or terms.dtype))
    # Autograd forbids changing in place a view that a Function returns.
    own = sums[:tokens].to(terms.dtype).detach()
    return lambda: own
