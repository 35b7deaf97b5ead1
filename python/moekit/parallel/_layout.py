"""One rank's part of a layer, and how a token's slots find the rank that serves them."""

import torch
from torch import Tensor

from moekit.parallel._placement import Placement, even_runs

# No MX or NVFP4 block is ever cut, and the fast kernels get the multiples of 8 that they need.
_INTER_STEP = 32


class Layout:
    """Rank `ep_rank · tp + tp_rank` holds the `tp_rank`-th slice of the experts of `ep_rank`.

    A seat is one copy of an expert: the i-th of `ep_rank` is seat `ep_rank · seats + i`.
    """

    def __init__(self, placement: Placement, inter: int, tp: int, rank: int) -> None:
        steps = -(-inter // _INTER_STEP)
        if steps < tp:
            raise ValueError(
                f"inter is cut at multiples of {_INTER_STEP}, so {inter} allows a tp of {steps}, got {tp}"
            )
        self.placement = placement
        self.whole_inter = inter
        self.tp = tp
        self.rank = rank
        self.ep = len(placement.held)
        self.ep_rank, self.tp_rank = divmod(rank, tp)
        self.held = placement.held[self.ep_rank]
        run = even_runs(steps, tp)[self.tp_rank]
        self.inter = range(run.start * _INTER_STEP, min(run.stop * _INTER_STEP, inter))
        self.seats = max(map(len, placement.held))
        self._tables: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def seats_of(self, topk_ids: Tensor) -> Tensor:
        """`[tokens, top_k]`, with -1 for an id that is no expert's. Tokens take the copies in turn."""
        table, copies = self._tables_on(topk_ids.device)
        experts = len(table) - 1
        ids = torch.where((topk_ids >= 0) & (topk_ids < experts), topk_ids, experts).long()
        turn = torch.arange(self.rank, self.rank + len(ids), device=ids.device)
        return table[ids, turn[:, None] % copies[ids]]

    def destinations(self, seats: Tensor) -> Tensor:
        """`[ranks, tokens]`: whether a rank holds a part of any of a token's experts."""
        owners = seats // self.seats
        wanted = (owners == torch.arange(self.ep, device=seats.device)[:, None, None]).any(2)
        return wanted[:, None].expand(-1, self.tp, -1).flatten(0, 1)

    def local_ids(self, seats: Tensor) -> Tensor:
        """Those of other ranks' seats lie outside this rank's weights."""
        return seats - self.ep_rank * self.seats

    def _tables_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._tables:
            rows: list[list[int]] = [[] for _ in range(self.placement.experts)] + [[-1]]
            for ep_rank, ids in enumerate(self.placement.held):
                for seat, expert in enumerate(ids, ep_rank * self.seats):
                    rows[expert].append(seat)
            copies = [len(row) for row in rows]
            width = max(copies)
            table = [row + [-1] * (width - len(row)) for row in rows]
            self._tables[device] = torch.tensor(table, device=device), torch.tensor(copies, device=device)
        return self._tables[device]
