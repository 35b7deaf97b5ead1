"""Several documents in one row of tokens."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

IGNORED_LABEL = -100
_MAX_TOKENS = 2**31 - 1


class PackedRow:
    """Where the documents of a packed row lie, and what a model needs to keep them apart.

    Nothing here waits for the device. So offsets on the host are checked, and those on a GPU are trusted.

    Args:
        cu_seqlens: The running sum of the documents' lengths, from 0: 5, 2 and 4 give `[0, 5, 7, 11]`.
        tokens: The row's length. What follows the last document is padding.
        cu_seqlens_padded: The documents' offsets in the row, if each has padding of its own after it.
        device: Of the tensors that this makes; by default that of `cu_seqlens`.

    Attributes:
        mask: bool `[1, tokens]`, false for padding.
        position_ids: int64 `[1, tokens]`, from 0 in each document.
        offsets: int32; where each document starts, then the padding at the end, then `tokens`.
        max_seqlen: The longest step of `offsets`, or `tokens` if they came from a GPU.
    """

    def __init__(
        self,
        cu_seqlens: Tensor | Sequence[int],
        tokens: int,
        *,
        cu_seqlens_padded: Tensor | Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not 1 <= tokens <= _MAX_TOKENS:
            raise ValueError(f"PackedRow: tokens must be from 1 to {_MAX_TOKENS}, got {tokens}")
        real = _as_offsets("cu_seqlens", cu_seqlens)
        stored = real if cu_seqlens_padded is None else _as_offsets("cu_seqlens_padded", cu_seqlens_padded)
        if (stored.shape, stored.device) != (real.shape, real.device):
            raise ValueError(
                f"PackedRow: cu_seqlens_padded must have the {len(real)} entries of cu_seqlens on "
                f"{real.device}, got {len(stored)} on {stored.device}"
            )
        self.tokens = tokens
        self.max_seqlen = tokens
        offsets = nn.functional.pad(stored, (0, 1), value=tokens)
        self._host_offsets: list[int] | None = None
        if real.is_cpu:
            _check(real.tolist(), stored.tolist(), tokens)
            offsets = stored if stored[-1] == tokens else offsets
            self._host_offsets = offsets.tolist()
            self.max_seqlen = int(offsets.diff().max())
        if device is not None:
            # A copy to the host is not complete until it is waited for.
            later = torch.device(device).type != "cpu"
            real, stored, offsets = (part.to(device, non_blocking=later) for part in (real, stored, offsets))
        self.offsets = offsets.int()

        # Both come from marks at the documents' ends, so that no index of each token's document is needed.
        marks = offsets.new_zeros(tokens + 1)
        starts = marks.scatter(0, offsets, offsets).cummax(0).values[:-1]
        self.position_ids = (torch.arange(tokens, device=offsets.device) - starts)[None]
        ones = torch.ones_like(stored[:-1])
        edges = marks.scatter_add(0, stored[:-1], ones).scatter_add_(0, stored[:-1] + real.diff(), -ones)
        self.mask = (edges.cumsum(0)[:-1] > 0)[None]

    @cached_property
    def seq_idx(self) -> Tensor:
        """Each token's document, as int32 `[1, tokens]`, built on first use. Padding at the end is one."""
        places = torch.arange(self.tokens, dtype=torch.int32, device=self.offsets.device)
        return torch.searchsorted(self.offsets[1:], places, right=True, out_int32=True)[None]

    def labels(self, token_ids: Tensor) -> Tensor:
        """Labels for a loss that shifts them: -100 for padding, and for each document's first token."""
        self._require_row("token_ids", token_ids)
        return token_ids.masked_fill(~self.mask | (self.position_ids == 0), IGNORED_LABEL)

    def inputs_for(self, model: nn.Module, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        """The keyword arguments with which a transformers model treats each document as if it were alone.

        `labels` are unshifted, and by default `input_ids`. The first call adds hooks to the model, which do
        nothing when it is called without these arguments.
        """
        from moekit._transformers.packing import packed_arguments

        self._require_row("input_ids", input_ids)
        labels = self.labels(input_ids if labels is None else labels)
        return {"input_ids": input_ids, "labels": labels, **packed_arguments(model, self)}

    def _spans(self) -> list[int]:
        """The steps of `offsets` that hold a token. This reads offsets that came from a GPU, once."""
        if self._host_offsets is None:
            self._host_offsets = self.offsets.tolist()
        return [end - start for start, end in pairwise(self._host_offsets) if end > start]

    def _require_row(self, name: str, ids: Tensor) -> None:
        if (ids.shape, ids.device) != (self.mask.shape, self.mask.device):
            raise ValueError(
                f"PackedRow: {name} must be [1, {self.tokens}] on {self.mask.device}, "
                f"got {list(ids.shape)} on {ids.device}"
            )


def _as_offsets(name: str, values: Tensor | Sequence[int]) -> Tensor:
    offsets = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    # A data loader adds a batch of one.
    offsets = offsets.squeeze(0) if offsets.dim() == 2 else offsets
    if offsets.dim() != 1 or len(offsets) < 2 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"PackedRow: {name} must be int32 or int64 [documents + 1], "
            f"got {offsets.dtype} {list(offsets.shape)}"
        )
    return offsets.long()


def _check(real: list[int], stored: list[int], tokens: int) -> None:
    for name, offsets in (("cu_seqlens", real), ("cu_seqlens_padded", stored)):
        if offsets[0] != 0:
            raise ValueError(f"PackedRow: {name} must start at 0, got {offsets[0]}")
        for start, end in pairwise(offsets):
            if end < start:
                raise ValueError(f"PackedRow: {name} must not fall, but goes from {start} to {end}")
        if offsets[-1] > tokens:
            raise ValueError(f"PackedRow: {name} ends at {offsets[-1]}, past the row's {tokens} tokens")
    for index in range(len(real) - 1):
        length, room = real[index + 1] - real[index], stored[index + 1] - stored[index]
        if length > room:
            raise ValueError(
                f"PackedRow: document {index} has {length} tokens, but cu_seqlens_padded gives it {room}"
            )
