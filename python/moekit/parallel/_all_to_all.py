"""The exchange in which a token goes only to the ranks that hold its experts, and once to each."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from moekit.parallel import _fp8_rows
from moekit.parallel._call import Call, check_capacity, check_count, unpack_slots
from moekit.parallel._ranks import Ranks
from moekit.parallel._transfer import Arrival, start

_MAX_CHUNKS = 64


@dataclass(frozen=True, kw_only=True)
class AllToAll:
    """Dispatches the tokens to their experts' ranks, and combines what comes back, in fp32.

    Args:
        capacity: Sends exactly this many rows to each rank, so that the host never waits for their counts.
            A token that finds no room gets an output of NaNs.
        chunks: Cuts the tokens, and the capacity, into this many parts. One travels while another computes.
        fp8: The tokens travel as E4M3, with a scale for each 128 values. Outputs and gradients do not.
    """

    capacity: int | None = None
    chunks: int = 1
    fp8: bool = False

    def __post_init__(self) -> None:
        check_capacity("AllToAll", self.capacity)
        check_count("AllToAll: chunks", self.chunks, _MAX_CHUNKS)

    def _run(self, call: Call) -> Tensor:
        routes = self._routes(call)
        xs, slots = call.x.tensor_split(self.chunks), call.slots.tensor_split(self.chunks)

        def dispatch(chunk: int) -> list[Arrival]:
            route = routes[chunk]
            return [
                start(xs[chunk], route.dispatch_fp8 if self.fp8 else route.dispatch, route.combine),
                start(slots[chunk], route.dispatch, route.combine),
            ]

        coming, returning = dispatch(0), []
        for chunk, route in enumerate(routes):
            current, coming = coming, dispatch(chunk + 1) if chunk + 1 < self.chunks else []
            terms = call.partial_sum(*(arrival() for arrival in current))
            returning.append(start(terms, route.combine, route.dispatch))
        y = _joined([arrival() for arrival in returning])
        if self.capacity is None or len(y) <= self.capacity:
            return y
        return y.masked_fill(_joined([route.left_out() for route in routes])[:, None], torch.nan)

    def _routes(self, call: Call) -> list["_Route"]:
        ranks = call.ranks
        wanted = call.layout.destinations(unpack_slots(call.slots)[0]).tensor_split(self.chunks, 1)
        if self.capacity is not None:
            rows = [-(-self.capacity // self.chunks)] * ranks.size
            room = torch.full((ranks.size,), rows[0], device=call.x.device)
            return [_Route(ranks, part, room, rows, rows) for part in wanted]
        own = [part.sum(1) for part in wanted]
        counts = ranks.share_counts(torch.cat(own), call.facts)
        routes = []
        for chunk, part in enumerate(wanted):
            table = [row[chunk * ranks.size : (chunk + 1) * ranks.size] for row in counts]
            received = [row[ranks.rank] for row in table]
            routes.append(_Route(ranks, part, own[chunk], table[ranks.rank], received))
        return routes


class _Route:
    """The rows that one chunk sends to each rank. `dispatch` and `combine` are each other's gradient."""

    def __init__(
        self, ranks: Ranks, wanted: Tensor, room: Tensor, sent: list[int], received: list[int]
    ) -> None:
        """`wanted` is `[ranks, tokens]`, and `room` is `sent` on the device."""
        self._ranks, self._sent, self._received = ranks, sent, received
        self._tokens, rows = wanted.shape[1], sum(sent)
        turn = wanted.cumsum(1)
        self._overflow = wanted & (turn > room[:, None])
        row = torch.where(wanted & ~self._overflow, (room.cumsum(0) - room)[:, None] + turn - 1, rows)
        tokens = torch.arange(self._tokens, device=wanted.device).expand_as(row)
        # An unused row belongs to a token of zeros, after the last.
        owners = row.new_full((rows + 1,), self._tokens)
        self._token_of_row = owners.scatter_(0, row.flatten(), tokens.flatten())[:rows]

    def left_out(self) -> Tensor:
        return self._overflow.any(0)

    def dispatch(self, by_token: Tensor) -> Arrival:
        rows = pad(by_token, (0, 0, 0, 1)).index_select(0, self._token_of_row)
        return self._swap(rows, self._sent, self._received)

    def dispatch_fp8(self, x: Tensor) -> Arrival:
        arrival = self.dispatch(_fp8_rows.encode(x))
        return lambda: _fp8_rows.decode(arrival(), x.shape[1], x.dtype)

    def combine(self, by_row: Tensor) -> Arrival:
        arrival = self._swap(by_row.contiguous(), self._received, self._sent)

        def add_up() -> Tensor:
            rows = arrival()
            sums = rows.new_zeros((self._tokens + 1, rows.shape[1]), dtype=torch.float32)
            # One rank's rows hold no token twice, so a GPU too adds them in a fixed order.
            for tokens, part in zip(
                self._token_of_row.split(self._sent), rows.split(self._sent), strict=True
            ):
                sums.index_add_(0, tokens, part.float())
            # Autograd forbids changing in place a view that a Function returns.
            return sums[:-1].to(rows.dtype).detach()

        return add_up

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Arrival:
        arriving = rows.new_empty((sum(received), rows.shape[1]))
        work: Any = dist.all_to_all_single(arriving, rows, received, sent, self._ranks.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arriving

        return wait


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
