"""The positions, padding, packed documents and cache slots of the tokens in a forward pass.

B batch, S new tokens. A masked token counts as absent: it takes no position and no slot.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.models.cache import Cache
from boostr.models.journal import MOST_TOKENS, Journal
from boostr.models.tentative import saved_slots
from boostr.runtime.passes import Handover, PerPass

if TYPE_CHECKING:
    from boostr.models.parallel.regions import SplitLayer

T = TypeVar("T")


class Repeats(NamedTuple):
    """Relates a row of T tokens to its S distinct ones, as `models/prefixes.py` explains."""

    firsts: Tensor  # [S]: where each distinct token first occurs in the row
    places: Tensor  # [T]: which distinct token each of the row's is


@dataclass
class Step(PerPass):
    """What every layer needs to know about the tokens in this pass.

    It is made of tensors, so that a recorded pass can be replayed at another position.
    """

    positions: Tensor  # [B, S]
    extents: Tensor  # [B, S]: the largest position in the token's sequence, plus 1
    tokens: Tensor  # [B, S]: 0, 1, 2, ... over the whole batch
    slots: Tensor | None = None  # [B, S]: where keys go, -1 for a pad; None if they stay in place
    spans: Tensor | None = None  # [B, S, 2]: the slots that a token sees; None for plain causal
    mask: Tensor | None = None  # [B, S]: false for a pad
    seq_idx: Tensor | None = None  # [B, S]: the number of the packed document
    _longest: int | None = None  # with a cache and several tokens: no row is longer after the pass
    # With a cache, for each window size: the slots and spans in a ring buffer of that size.
    _rings: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _journal: Journal | None = None  # only in a tentative pass
    # In a tentative pass, for each window size whose ring has wrapped: its `ring_table`.
    _saved_slots: dict[int, Tensor] = field(default_factory=dict)
    # If the pass has only a row's distinct tokens. `seq_idx` and spans still count the whole row.
    _repeats: Repeats | None = None
    # Collects a router's logits and choices. It is a function, since FSDP2 would copy a list.
    _note_route: Callable[[tuple[Tensor, Tensor]], None] | None = None
    _looks_inside: bool = False  # whether the pass returns attention weights
    # While a layer that is split over ranks runs, in such a pass or in training: its record.
    _split: "SplitLayer | None" = None
    _shared: dict[object, Any] = field(default_factory=dict)
    _handover: Handover = field(default_factory=lambda: Handover())  # torch.compile needs this

    @classmethod
    def uncached(
        cls,
        batch: int,
        length: int,
        mask: Tensor | None,
        positions: Tensor | None,
        device: torch.device,
    ) -> "Step":
        """Return the step for a pass with no cache. Positions that restart mark documents."""
        real = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask
        ends = real.cumsum(1)
        slots = torch.where(real, ends - 1, -1)
        starts, document = torch.zeros_like(ends), None
        if positions is None:
            positions, extents = slots.clamp(min=0), ends[:, -1:].expand(batch, length)
        else:
            opens = (positions == 0) & real
            document = opens.cumsum(1)
            starts = torch.where(opens, slots, 0).cummax(1).values
            reach = torch.where(real, positions + 1, 0)
            longest = reach.new_zeros(batch, length + 1).scatter_reduce(1, document, reach, "amax")
            extents = longest.gather(1, document)
        plain = mask is None and document is None
        spans = None if plain else torch.stack([starts, torch.where(real, ends, starts)], -1)
        tokens = torch.arange(batch * length, device=device).view(batch, length)
        return cls(
            positions, extents, tokens, None if mask is None else slots, spans, mask, document
        )

    @classmethod
    def cached(
        cls, table: Tensor, mask: Tensor | None, windows: Sequence[int], longest: int | None = None
    ) -> "Step":
        """Return the step for a pass with a cache, as views into a `cached_table`."""
        whole, *rings = (
            (table[..., i], table[..., i + 1 : i + 3]) for i in range(3, table.shape[2], 3)
        )
        step = cls(table[..., 0], table[..., 1], table[..., 2], *whole, mask)
        step._longest, step._rings = longest, dict(zip(windows, rings, strict=True))
        return step

    def _last_token(self) -> "Step":
        """Return the step of each row's last token, for layers that write nothing to the cache."""
        assert self.spans is not None
        tokens = torch.arange(len(self.tokens), device=self.tokens.device)[:, None]
        last = self.positions[:, -1:], self.extents[:, -1:], tokens
        return Step(*last, spans=self.spans[:, -1:], _handover=self._handover)

    def _repeated(self, x: Tensor, dim: int = 1) -> Tensor:
        """Turn a tensor with this pass's tokens along `dim` into one with every document whole."""
        if self._repeats is None:
            return x
        return x.transpose(1, dim).index_select(1, self._repeats.places).transpose(1, dim)

    def _distinct(self, x: Tensor) -> Tensor:
        """Undo `_repeated`, for [B, T, ...]."""
        return x if self._repeats is None else x.index_select(1, self._repeats.firsts)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """Return a value that the layers of this pass share. The first to ask computes it."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]  # type: ignore[no-any-return]

    def targets(self, labels: Tensor) -> Tensor:
        """Shift labels: each token gets that of the next real token of its document, or -100."""
        if self.seq_idx is not None:
            labels = labels.masked_fill(self.positions == 0, IGNORED_LABEL)
        labels = F.pad(labels, (0, 1), value=IGNORED_LABEL)
        if self.mask is None:
            return labels[:, 1:]
        length = self.mask.shape[1]
        column = torch.where(self.mask, torch.arange(length, device=labels.device), length)
        following = F.pad(column[:, 1:], (0, 1), value=length).flip(1).cummin(1).values.flip(1)
        return labels.gather(1, following).masked_fill(~self.mask, IGNORED_LABEL)


def cached_table(
    cache: Cache, length: int, mask: Tensor | None, positions: Tensor | None
) -> Tensor:
    """Return [B, S, 6 or more]: the position, extent, number, slot and span of each new token.

    A slot and a span for each window's ring buffer follow. It is all one tensor, so that a replayed
    step has one small input to refresh.
    """
    lengths, final = cache._lengths, cache._final_lengths
    windows, device = cache._windows, cache.device
    if length == 1 and mask is None and positions is None and final is None:
        rows = [[[at, at + 1, row, at, 0, at + 1]] for row, at in enumerate(lengths)]
        for window in windows:
            for [row], at in zip(rows, lengths, strict=True):
                row += at % window, 0, min(at + 1, window)
        # The usual decode step, in few torch calls, and none that waits for a GPU.
        return torch.tensor(rows, device="cpu").to(device, non_blocking=True)
    batch = len(lengths)
    real = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask
    ends = real.cumsum(1) + torch.tensor(lengths, device=device)[:, None]
    slots = torch.where(real, ends - 1, -1)
    positions = slots.clamp(min=0) if positions is None else positions
    extents = torch.where(real, positions + 1, 0).amax(1, keepdim=True)
    if final is not None:
        extents = extents.maximum(torch.tensor(final, device=device)[:, None])
    tokens = torch.arange(batch * length, device=device).view(batch, length)
    zeros, ends = torch.zeros_like(ends), ends * real
    columns = [positions, extents.expand_as(ends), tokens, slots, zeros, ends]
    for window in windows:
        columns += torch.where(real, slots % window, -1), zeros, ends.clamp(max=window)
    return torch.stack(columns, -1)


def tentative_table(cache: Cache, real: list[list[bool]], positions: Tensor | None) -> Tensor:
    """Return a `cached_table` that gives each token the extent that it would have had alone."""
    given = None if positions is None else positions.tolist()
    entries: list[list[int]] = []
    for row, (at, flags) in enumerate(zip(cache._lengths, real, strict=True)):
        for column, is_real in enumerate(flags):
            slot, end = (at, at + 1) if is_real else (-1, 0)
            position = max(slot, 0) if given is None else given[row][column]
            entry = [position, position + 1, len(entries), slot, 0, end]
            for window in cache._windows:
                entry += slot % window if is_real else -1, 0, min(end, window)
            entries.append(entry)
            at += is_real
    return torch.tensor(entries, device=cache.device).view(len(real), len(real[0]), -1)


def ring_table(cache: Cache, window: int) -> Tensor:
    """Return [B, MOST_TOKENS + window]: the slots of a ring that a tentative pass saves, and then
    for each slot of the ring its place among those, or -1.
    """
    saved = torch.tensor([saved_slots(at, window) for at in cache._lengths], device=cache.device)
    places = (torch.arange(window, device=cache.device) - saved[:, :1]) % window
    return torch.cat([saved, places.masked_fill_(places >= MOST_TOKENS, -1)], 1)
