"""Mock data: uniform random tokens. A row depends on the seed and its number alone, not on who reads it."""

import random
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from moekit import PackedRow
from moekit.train_bench._recipe import Recipe

# A packed row's documents take from 1/32 to 1/4 of it.
_SHORTEST, _LONGEST = 32, 4


class Batch(NamedTuple):
    ids: Tensor
    # If the rows are packed, they are joined into one.
    row: PackedRow | None


class MockData:
    def __init__(self, recipe: Recipe, vocabulary: int) -> None:
        self._recipe = recipe
        self._vocabulary = vocabulary

    def lengths(self, step: int) -> list[int]:
        """Of all the documents of a step."""
        return [length for row in range(self._recipe.global_batch) for length in self._documents(step, row)]

    def batch(self, step: int, rows: range, device: torch.device) -> Batch:
        seq_len = self._recipe.seq_len
        ids = torch.stack([self._tokens(step, row) for row in rows]).to(device, non_blocking=True)
        if not self._recipe.packed:
            return Batch(ids, None)
        lengths: list[int] = []
        rooms: list[int] = []
        for row in rows:
            documents = self._documents(step, row)
            lengths += documents
            rooms += [*documents[:-1], seq_len - sum(documents[:-1])]
        real, stored = ([0, *accumulate(sizes)] for sizes in (lengths, rooms))
        return Batch(ids.view(1, -1), PackedRow(real, ids.numel(), cu_seqlens_padded=stored, device=device))

    def _random(self, step: int, row: int) -> random.Random:
        return random.Random(f"{self._recipe.seed} {step} {row}")

    def _tokens(self, step: int, row: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._random(step, row).getrandbits(63))
        return torch.randint(self._vocabulary, (self._recipe.seq_len,), generator=generator)

    def _documents(self, step: int, row: int) -> list[int]:
        """As many as fit. The rest of the row is padding."""
        room = self._recipe.seq_len
        if not self._recipe.packed:
            return [room]
        bounds = max(room // _SHORTEST, 2), max(room // _LONGEST, 2)
        chance = self._random(step, row)
        lengths = []
        while (length := chance.randint(*bounds)) <= room:
            lengths.append(length)
            room -= length
        return lengths
