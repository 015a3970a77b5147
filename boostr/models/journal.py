"""What layers write down in a tentative pass, so that it can be undone without their weights.

A recurrent layer keeps its state from before the pass, and the small inputs that each token gave to
the recurrence. Undoing puts the state back, and applies the accepted tokens again. B batch.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boostr.ops.torch_internals import no_dispatch_modes, no_function_modes
from boostr.runtime.memory import Specs, allocate_releasable

MOST_TOKENS = 16  # in a row of a tentative pass


class Rewind(NamedTuple):
    """Where one row goes back to. Each tensor is [1, MOST_TOKENS], and a slot of -1 is skipped."""

    accepted: Tensor  # for each column of the pass, whether its token stays
    # By window size: the ring's slots that the pass saved, and those of the tokens that stay in it.
    rings: dict[int, tuple[Tensor, Tensor]]


@dataclass(eq=False)
class Entry:
    """How to rewind some of a layer's state: `undo(rewind, rows of the tensors, constants)`."""

    undo: Callable[[Rewind, Sequence[Tensor], Sequence[Any]], None]
    states: Sequence[Tensor]  # [B, ...]: in the cache
    copies: Sequence[Tensor]  # [B, ...]: in the journal
    constants: Sequence[Any]

    def __call__(self, row: int, rewind: Rewind) -> None:
        rows = [tensor[row : row + 1] for tensor in (*self.states, *self.copies)]
        self.undo(rewind, rows, self.constants)


class Journal:
    """The entries of one cache. Their memory stays in place, since recorded passes write to it."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        """It takes up to `capacity` entries, and ignores any more."""
        self._entries: list[Entry] = []
        self._numbers: dict[int, int] = {}  # of the entries, by the identity of their copies
        with torch.inference_mode(False):
            # How often each entry was noted. It is a tensor, so that a replayed pass counts too.
            self._counts = torch.zeros(capacity, dtype=torch.float32, device=device)
        self._copies: dict[object, list[Tensor]] = {}
        self._releases: list[Callable[[], None]] = []

    def copies_for(self, state: Tensor, specs: Specs) -> list[Tensor]:
        """Return tensors of these shapes and dtypes, which are the same ones in every pass."""
        with no_function_modes(), no_dispatch_modes():  # hidden from a recording
            key = state.data_ptr(), *specs
            if key not in self._copies:
                with torch.inference_mode(False):
                    self._copies[key], release = allocate_releasable(specs, state.device)
                self._releases += [release] if release else []
        return self._copies[key]

    def note(self, entry: Entry) -> None:
        """Add an entry. An earlier one that does the same stands in, to keep its recording."""
        number = self._numbers.setdefault(id(entry.copies), len(self._entries))
        if number == len(self._entries):
            self._entries.append(entry)
        elif not all(map(operator.is_, self._entries[number].constants, entry.constants)):
            self._entries[number] = entry
        if number < len(self._counts):
            self._counts[number : number + 1].add_(1)

    def begin(self) -> None:
        self._counts.zero_()

    def noted(self) -> list[Entry]:
        """Return the entries that were noted since `begin`, each as often as it was."""
        counts = self._counts[: len(self._entries)].tolist()
        return [e for e, n in zip(self._entries, counts, strict=False) for _ in range(int(n))]

    def advance(
        self,
        run: Callable[..., Tensor],
        state: Tensor,
        mask: Tensor | None,
        inputs: Sequence[Tensor],
        constants: Sequence[Any],
    ) -> Tensor:
        """Return `run(state, mask, *inputs, *constants)`, which moves `state` on in place.

        `inputs` are [B, S, ...]. `run` also takes `initial_state` and `old_state`, and treats
        those and `mask` as `ops.ssd_steps` does.
        """
        specs = [((len(x), MOST_TOKENS, *x.shape[2:]), x.dtype) for x in inputs]
        before, *kept = copies = self.copies_for(state, [(state.shape, state.dtype), *specs])
        for copy, x in zip(kept, inputs, strict=True):
            copy[:, : x.shape[1]].copy_(x)
        self.note(Entry(_apply_again, [state], copies, (run, *self._copied(state, constants))))
        return run(state, mask, *inputs, *constants, old_state=before)

    def release(self) -> None:
        """Give the pages back to the system, until the next pass writes to them."""
        for release in self._releases:
            release()

    def _copied(self, state: Tensor, constants: Sequence[Any]) -> list[Any]:
        """Copy the small weights among `constants`, which may change before a rollback."""
        weights = [value for value in constants if isinstance(value, Tensor)]
        copies = self.copies_for(state, [(weight.shape, weight.dtype) for weight in weights])
        for copy, weight in zip(copies, weights, strict=True):
            copy.flatten().copy_(weight.flatten())
        rest = iter(copies)
        return [next(rest) if isinstance(value, Tensor) else value for value in constants]


def _apply_again(rewind: Rewind, tensors: Sequence[Tensor], constants: Sequence[Any]) -> None:
    (state, before, *inputs), (run, *others) = tensors, constants
    run(state, rewind.accepted, *inputs, *others, initial_state=before)
