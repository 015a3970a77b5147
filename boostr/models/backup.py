"""Puts a cache's tensors back as they were, after a pass that raised an exception.

Keys that went into empty slots are just cleared, which needs no preparation. What a pass overwrites
is copied first: recurrent state, and the slots of a ring that has wrapped.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.models.state import State


class Backup:
    """Belongs to one tuple of a cache's layers. `after` is the lengths that a pass will leave."""

    def __init__(self, layers: Sequence[State]) -> None:
        states = [part for state in layers for part in state._leaves()]
        self._slotted = [s for s in states if s._is_built_in() and s._by_slot()]
        self._others = [s for s in states if s not in self._slotted and vars(s)]
        self._windows = sorted({window for s in self._slotted for window in s._windows()})
        self.is_saved = False  # for the present pass
        self._fields: list[dict[str, Any]] = []  # of the others, since a mixer may rebind them
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []  # reused: fresh pages take longer than the copying does
        self._rings: list[tuple[Tensor, Tensor, Tensor]] = []  # a tensor, slots, and their values

    def is_needed(self, after: Sequence[int]) -> bool:
        """Return whether the pass can be undone only if `save` comes before it."""
        return bool(self._others or (self._windows and max(after) > self._windows[0]))

    def save(self, before: Sequence[int], after: Sequence[int]) -> None:
        if self.is_saved or not self.is_needed(after):
            return
        longest = max(after)
        self._fields = [vars(state).copy() for state in self._others]
        self._tensors = [t for state in self._others for t in _overwritten(state, longest)]
        if _specs(self._copies) != _specs(self._tensors):
            with torch.inference_mode(False):
                self._copies = [torch.empty_like(tensor) for tensor in self._tensors]
        for copy, tensor in zip(self._copies, self._tensors, strict=True):
            copy.copy_(tensor)
        self._rings = []
        for window in (window for window in self._windows if longest > window):
            written = {at % window for n in map(range, before, after) for at in n[:window]}
            tensors = [t for s in self._slotted if window in s._windows() for t in s._by_slot()]
            slots = torch.tensor([*written], dtype=torch.int64, device=tensors[0].device)
            self._rings += [(tensor, slots, tensor.index_select(2, slots)) for tensor in tensors]
        self.is_saved = True

    @torch.no_grad()
    def restore(self, before: Sequence[int], after: Sequence[int]) -> bool:
        """Undo as much of the pass as has run. Return False, and do nothing, if that cannot be."""
        if self.is_needed(after) and not self.is_saved:
            return False
        for state, fields in zip(self._others, self._fields, strict=True):
            vars(state).clear()
            vars(state).update(fields)
        appended = [state for state in self._slotted if state.can_trim(max(after))]
        for state in appended + [state for state in self._others if _only_appends(state)]:
            for row, (length, held) in enumerate(zip(before, after, strict=True)):
                if held > length:
                    state.trim(row, held, length)
        if self.is_saved:
            for state, fields in zip(self._others, self._fields, strict=True):
                vars(state).update(fields)  # a user's `trim` may have changed them again
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                tensor.copy_(copy)
            for tensor, slots, values in self._rings:
                tensor.index_copy_(2, slots, values)
        return True


def _only_appends(state: State) -> bool:
    return type(state).used is not State.used and state.can_trim(sys.maxsize)


def _overwritten(state: State, longest: int) -> list[Tensor]:
    """Return the tensors, or views of them, that `trim` cannot put back."""
    if _only_appends(state):
        pairs = zip(state.tensors(), state.used(0).tensors(), strict=True)
        return [tensor for tensor, empty in pairs if tensor.shape == empty.shape]
    return state.used(longest).tensors()


def _specs(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
