"""A cache's tentative passes: their recordings, and the rollback of a row into the latest one."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.journal import MOST_TOKENS, Entry, Journal, Rewind
from boostr.models.state import State, bytes_of
from boostr.runtime import agreement
from boostr.runtime.devices import rounds_tokens_alike
from boostr.runtime.memory import require_memory
from boostr.runtime.replay import Replay

_MOST_ENTRIES = 16  # for a mixer: it has up to four, and others for inputs of another dtype


@dataclass
class Draft:
    """One row's part in the latest tentative pass."""

    start: int  # the row's length before the pass
    columns: Sequence[int]  # of the pass, where the row's tokens were
    scaled_for: int  # as the row's history had it before the pass
    ids: list[int | Tensor] | None = None  # of its tokens, if known, while a trim is postponed
    saved: tuple[State, ...] | None = None  # for `State.rewind`, if there may be no journal
    held: int = 0  # how many tokens the row's tensors hold now


@dataclass
class Shape:
    """What is known of the tentative passes that share a recording."""

    wrapped: Sequence[int]  # the windows whose rings have wrapped
    replay: Replay = field(default_factory=Replay)
    entries: list[Entry] = field(default_factory=list)  # that the latest of them noted
    is_checked: bool = False


class Tentative:
    """Belongs to one tuple of a cache's layers, and is replaced with it."""

    def __init__(self, layers: Sequence[State], device: torch.device) -> None:
        self._journal: Journal | None = None
        self.shapes: dict[tuple[int, int], Shape] = {}  # by length and number of wrapped windows
        self.drafts: dict[int, Draft] = {}  # by row, until something else changes that row
        self._latest: Shape | None = None  # None if the latest pass left no complete journal
        states = [part for state in layers for part in state._leaves() if part.tensors()]
        self._own = [state for state in states if state._is_built_in()]
        self._users = [state for state in states if not state._is_built_in()]
        self.rolls_back = all(state.can_trim(sys.maxsize) for state in self._users)
        dtypes = {tensor.dtype for state in states for tensor in state.tensors()}
        self.is_exact = not self._users and torch.float64 not in dtypes
        self.may_lack_journal = True  # until a pass has left a complete one
        self._device = device
        self._rollbacks: dict[int, tuple[list[Entry], Replay]] = {}  # by row
        self._no_model = nn.Module()
        self._zeros: dict[tuple[torch.dtype, int], Tensor] = {}

    def open_journal(self) -> Journal:
        """Return the journal. Raises MemoryError the first time, if its copies would not fit."""
        if self._journal is None:
            size = bytes_of(state for state in self._own if not state._by_slot())
            what = "the copy of the recurrent state for a tentative pass"
            hint = "use fewer rows, or no speculation"
            with agreement.all_or_none("the journal"):
                require_memory(what, size, self._device, lambda _: hint)
            self._journal = Journal(_MOST_ENTRIES * len(self._own), self._device)
        return self._journal

    def release(self) -> None:
        """Give the journal's pages back to the system. No draft may be left."""
        if self._journal is not None:
            self._journal.release()

    def begin(self, drafts: dict[int, Draft], length: int, wrapped: Sequence[int]) -> Shape:
        """Start a pass of `length` tokens, and return what is kept for passes like it."""
        self.drafts, self._latest = drafts, None
        self.open_journal().begin()
        if (key := (length, len(wrapped))) not in self.shapes:
            self.shapes[key] = Shape(wrapped)
        return self.shapes[key]

    def end(self, shape: Shape) -> None:
        """Check that the layers noted all that the pass overwrote. A user's mixer may not have."""
        if (entries := self.open_journal().noted()) != shape.entries or not shape.is_checked:
            shape.entries, shape.is_checked = entries, True
            needed = [t for state in self._overwritten(shape) for t in state.tensors()]
            noted = [tensor for entry in shape.entries for tensor in entry.states]
            self.rolls_back &= sum(map(Tensor.numel, needed)) == sum(map(Tensor.numel, noted))
        self._latest = shape if self.rolls_back else None
        self.is_exact &= self.rolls_back
        self.may_lack_journal = not self.rolls_back
        for draft in self.drafts.values() if self.rolls_back else ():
            draft.saved = None

    def ran_natively(self) -> bool:
        """Return whether the latest pass used only boostr's kernels. torch's round differently."""
        plan = None if self._latest is None else self._latest.replay.recorded
        return plan is not None and plan.is_native

    def reach(self, row: int, length: int) -> int | None:
        """Return the most tokens, up to `length`, to which the latest pass can take a row back."""
        if (draft := self.drafts.get(row)) is None or length < draft.start:
            return None
        if self._latest is not None:
            return length
        return None if draft.saved is None else draft.start

    def roll_back(self, layers: Sequence[State], row: int, length: int) -> None:
        """Rewind a row's tensors to a `length` that `reach` has returned."""
        draft = self.drafts[row]
        if length == draft.held:
            return
        if self._latest is None:
            for state, saved in zip(layers, draft.saved or (), strict=True):
                state.rewind(row, draft.held, length, saved)
        else:
            with torch.inference_mode(False), torch.no_grad():
                self._undo(self._latest, row, draft, length)
            for state in self._users:
                state.trim(row, draft.held, length)
        draft.held = length

    def _overwritten(self, shape: Shape) -> list[State]:
        """Return the states in which a pass does more than fill empty slots."""
        return [s for s in self._own if not s._by_slot() or s._windows() & {*shape.wrapped}]

    def _undo(self, shape: Shape, row: int, draft: Draft, length: int) -> None:
        """Op by op this takes a good part of a decode step, so it is recorded and replayed too."""
        entries, replay = self._rollbacks.get(row, (None, None))
        if replay is None or entries != shape.entries:
            entries, replay = self._rollbacks[row] = shape.entries, Replay()
            for tensor in (tensor for state in self._own for tensor in state._by_slot()):
                width = tensor.shape[3]
                self._zeros.setdefault((tensor.dtype, width), tensor.new_zeros(width))

        def undo(accepted: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
            rejected, *rings = slots
            pairs = zip(rings[::2], rings[1::2], strict=True)
            rewind = Rewind(accepted, dict(zip(shape.wrapped, pairs, strict=True)))
            for entry in shape.entries:
                entry(row, rewind)
            overwritten = self._overwritten(shape)
            for tensor in (t for s in self._own if s not in overwritten for t in s._by_slot()):
                _, heads, _, width = tensor.shape
                zeros = self._zeros[tensor.dtype, width].expand(1, heads, MOST_TOKENS, width)
                ops.write_cache(tensor[row : row + 1], zeros, rejected)
            return ()

        inputs = tuple(torch.tensor(t, device=self._device) for t in _tables(shape, draft, length))
        replay.run(undo, inputs, self._no_model, [entry.constants for entry in shape.entries])


def computes_exactly(device: torch.device, batch: int) -> bool:
    """Return whether the kernels in use round a token alike, however many others the pass has."""
    return rounds_tokens_alike(device, batch * MOST_TOKENS)


def saved_slots(start: int, window: int) -> list[int]:
    """Return the slots of a ring that a tentative pass after `start` tokens may overwrite."""
    return [(start + n) % window if n < window else -1 for n in range(MOST_TOKENS)]


def _tables(shape: Shape, draft: Draft, length: int) -> tuple[object, object]:
    """Return `Rewind.accepted`, and the rejected tokens' slots followed by `Rewind.rings`."""
    places = [-1] * MOST_TOKENS  # of each column's token in its row
    for place, column in enumerate(draft.columns, draft.start):
        places[column] = place
    slots = [[at if at >= length else -1 for at in places]]
    for window in shape.wrapped:
        stays = range(max(length - window, 0), length)
        slots.append(saved_slots(draft.start, window))
        slots.append([at % window if at in stays else -1 for at in places])
    return [[0 <= at < length for at in places]], [[row] for row in slots]
