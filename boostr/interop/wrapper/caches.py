"""A boostr cache, as `generate` handles one."""

import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from boostr.generation.passes import goes_stale, with_room
from boostr.models import Cache, Decoder
from boostr.models.layers.keys import AttentionState

# What arguments and outputs call it, which depends on the version of transformers.
_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"


class GrowingCache(transformers.Cache):
    """`own` is the boostr cache, which the first pass makes with room for `room` tokens."""

    is_compileable = False  # the step is replayed instead

    def __init__(self, room: int = 0) -> None:
        super().__init__(layers=[])
        self.own: Cache | None = None
        self._room = room
        self._columns = 0  # transformers counts pads too

    def __repr__(self) -> str:
        return f"GrowingCache({self.own})"

    def __len__(self) -> int:
        return 0 if self.own is None else len(self.own.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def reset(self) -> None:
        self.own, self._columns = None, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, which keeps the recorded step."""
        rows = beam_idx.tolist()
        moved = {row: source for row, source in enumerate(rows) if row != source}
        if self.own is None or self.own._in_graph or len(rows) != len(self.own._lengths):
            self.batch_select_indices(beam_idx)
        elif moved:
            lengths = self.own._lengths
            targets, sources = torch.tensor([*moved.items()], device=self.own.device).unbind(1)
            for state in self.own.layers:
                for tensor in state.used(max(lengths)).tensors():
                    tensor[targets] = tensor[sources]
            self.own._lengths = [lengths[row] for row in rows]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.own is not None:
            self.own = self.own.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.own is not None:
            self.own = self.own.select(torch.arange(len(self.own._lengths) * repeats) // repeats)

    @property
    def is_croppable(self) -> bool:
        """Mamba2 state cannot rewind, and a window's ring has overwritten what it would need."""
        return self.own is None or (
            all(type(state) is AttentionState for state in self.own.layers)
            and not self.own._windows
            and set(self.own._lengths) == {self._columns}
        )

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a number below 0 is how many go, and one above how many stay."""
        count = int(tokens_to_remove)  # it may be a tensor
        kept = min(count, self._columns) if count > 0 else max(self._columns + count, 0)
        if self.own is None or kept == self._columns:
            return
        if not self.is_croppable:
            raise ValueError(
                "cannot crop a cache that has padding, a sliding window or Mamba2 state, so "
                "assisted decoding is out too; copy.deepcopy it before the tokens to undo"
            )
        self.own._lengths, self._columns = [kept] * len(self.own._lengths), kept

    def _making_room(self, decoder: Decoder, batch: int, new: int) -> Cache:
        if self.own is None:
            self.own = decoder.new_cache(batch, max(self._room, new))
        self.own = with_room(self.own, max(self.own._lengths) + new)
        return self.own

    def _goes_stale(self, decoder: Decoder, new: int) -> bool:
        own = self.own
        return own is not None and any(
            goes_stale(decoder, own, row, new) for row in range(len(own._lengths))
        )


def checked_cache(cache: Any) -> GrowingCache | None:
    if cache is None or isinstance(cache, GrowingCache):
        return cache
    raise TypeError(
        f"a boostr model cannot use a {type(cache).__name__}, which also rules out peft's prefix "
        "tuning. Pass the cache that it returned from an earlier call, or none"
    )
