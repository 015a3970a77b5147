"""A boostr cache behind the interface that transformers' `generate` expects."""

from typing import Any

import torch
import transformers
from torch import Tensor

from boostr.models import Cache, Decoder


class GrowingCache(transformers.Cache):
    """Wraps the boostr cache `own`. The first pass makes it, for at least `capacity` tokens."""

    is_compileable = False  # the step is replayed instead

    def __init__(self, capacity: int = 0) -> None:
        super().__init__(layers=[])
        self.own: Cache | None = None
        self._capacity = capacity
        self._columns = 0  # transformers counts pads too
        self._is_callers = False  # whether it was passed to `generate`, which must then fill it

    def __repr__(self) -> str:
        return f"GrowingCache({self.own})"

    def __len__(self) -> int:
        return 0 if self.own is None else len(self.own.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def reset(self) -> None:
        self.own, self._columns = None, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reorder the rows in place where possible, since that keeps the recorded step."""
        if self.own is not None and len(beam_idx) == self.own.batch_size:
            self.own.reorder_rows(beam_idx.tolist())
        else:
            self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.own is not None:
            self.own = self.own.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.own is not None:
            self.own = self.own.select(torch.arange(self.own.batch_size * repeats) // repeats)

    @property
    def is_croppable(self) -> bool:
        """False with padding, recurrent state, or a sliding window, which will overwrite keys."""
        return self.own is None or (
            not self.own.needs_marks and set(self.own.lengths.tolist()) == {self._columns}
        )

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number of tokens is removed, and a positive one kept."""
        count = int(tokens_to_remove)  # it may be a tensor
        kept = min(count, self._columns) if count > 0 else max(self._columns + count, 0)
        if self.own is None or kept == self._columns:
            return
        if not self.is_croppable:
            raise ValueError(
                "cannot crop a cache that has padding, a sliding window or Mamba2 state, so "
                "assisted decoding is out too; copy.deepcopy it before the tokens to undo"
            )
        for row in range(self.own.batch_size):
            self.own.trim(row, kept)
        self._columns = kept

    def _with_room_for(self, decoder: Decoder, batch: int, new: int) -> Cache:
        if self.own is None:
            self.own = decoder.new_cache(batch, max(self._capacity, new))
        self.own = self.own.with_capacity(max(map(self.own.length, self._rows())) + new)
        return self.own

    def _crosses_rope_switch(self, new: int) -> bool:
        own = self.own
        return own is not None and any(own.crosses_rope_switch(row, new) for row in self._rows())

    def _rows(self) -> range:
        return range(self.own.batch_size if self.own else 0)


def checked_cache(cache: Any) -> GrowingCache | None:
    if cache is None or isinstance(cache, GrowingCache):
        return cache
    raise TypeError(
        f"a boostr model cannot use a {type(cache).__name__}, which also rules out peft's prefix "
        "tuning. Pass the cache that it returned from an earlier call, or none"
    )
