"""The cache: what a model keeps of the tokens that it has seen, and the operations on its rows."""

import bisect
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from boostr.models.backup import Backup
from boostr.models.config import Config
from boostr.models.state import State, bytes_of
from boostr.models.tentative import Draft, Tentative, computes_exactly
from boostr.ops import InvalidArgument
from boostr.ops.arguments import check_count, has_values
from boostr.runtime import agreement
from boostr.runtime.memory import allocate_releasable, require_memory
from boostr.runtime.replay import Replay


@dataclass(frozen=True, eq=False)
class Mark:
    """A length to which a row can be trimmed, and the states that could not get back there.

    Nothing writes to it, so the copies of a row share it.
    """

    length: int
    layers: tuple[State, ...]


@dataclass
class History:
    """What went into a row. `generate` recognises a repeated conversation by it."""

    ids: list[int | Tensor] = field(default_factory=list)
    has_answer: bool = False  # whether the model has generated into the cache
    in_chat: bool = False  # whether the latest prompt went through the chat template
    scaled_for: int = 0  # the sequence length for which RoPE rotated the latest keys
    marks: tuple[Mark, ...] = ()  # the shortest first

    def copy(self) -> "History":
        return replace(self, ids=[*self.ids])


class Cache:
    """The state of every layer, and the number of tokens in each row. Pads take no space.

    `model.new_cache` makes one, and a forward pass advances it in place. It serves one thread at a
    time. A method raises `InvalidArgument` for a row or a length that is out of range. An exception
    in a user's code leaves it as it was. After a pass that failed midway for another reason, using
    a row may raise RuntimeError until it is reset or restored.
    """

    def __init__(
        self,
        config: Config,
        layers: Sequence[State],
        batch: int,
        max_length: int,
        device: torch.device,
        kv_dtype: str | None = None,
    ) -> None:
        """Allocate zeros with the shapes and dtypes of `layers`, or raise MemoryError."""
        what = f"a cache for {batch} {'row' if batch == 1 else 'rows'} of {max_length:,} tokens"
        specs = [(tensor.shape, tensor.dtype) for state in layers for tensor in state.tensors()]
        # Inference tensors cannot be written outside that mode.
        with agreement.all_or_none("a cache"), torch.inference_mode(False):
            hint = partial(_what_fits, layers, batch, max_length)
            require_memory(what, bytes_of(layers), device, hint)
            tensors, self._release_pages = allocate_releasable(specs, device)
        zeros = iter(tensors)
        # Whatever lies past a row's length stays zero, since a NaN there would get through a mask.
        self.batch_size, self.max_length, self.device = batch, max_length, device
        self._hold(tuple(state.map(lambda _: next(zeros)) for state in layers))
        self.kv_dtype = kv_dtype  # the model's, when it made this cache
        self.replay = Replay()  # a recorded step points into these tensors, so it lives with them
        self.histories = [History() for _ in range(batch)]
        self._is_tentative = False  # whether the next pass is
        self._postponed: set[int] = set()  # the rows whose tensors still hold rejected tokens
        self._config = config
        self._lengths = [0] * batch  # on the host, so that no check waits for a device
        self._windows = sorted({window for state in layers for window in state._windows()})
        self._final_lengths: Sequence[int] | None = None
        self._last_only = False
        self._in_graph = False  # whether a backward pass may still need the tensors as they are
        self._torn: set[int] = set()  # the rows in which only some layers were updated

    def __repr__(self) -> str:
        return f"Cache(lengths={self._lengths}, max_length={self.max_length})"

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return vars(self) | dict.fromkeys(["_release_pages", "_tentative", "_backup"])

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _is_tentative=False, _postponed=set())
        self._hold(self.layers)

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    @property
    def lengths(self) -> Tensor:
        """The number of tokens in each row: [B], int64, on the CPU."""
        return torch.tensor(self._lengths, device="cpu")

    def length(self, row: int = 0) -> int:
        """Return the number of tokens in a row."""
        return self._lengths[self._checked(row)]

    def known_ids(self, row: int = 0) -> list[int]:
        """Return the ids in a row, or [] if it was not filled from ids alone."""
        ids = self.histories[row].ids
        if len(ids) != self._lengths[row] or row in self._torn:
            return []
        # A GPU's decode steps leave tensors here, which are fetched together and only once.
        if pending := {at: t.view(1) for at, t in enumerate(ids) if isinstance(t, Tensor)}:
            for at, token in zip(pending, torch.cat([*pending.values()]).tolist(), strict=True):
                ids[at] = token
        return [*map(int, ids)]

    def reset(self) -> None:
        """Empty every row, and give the pages back to the system. The recorded step stays valid."""
        for row in range(self.batch_size):
            self.reset_row(row)
        if self._release_pages is not None:
            self._release_pages()
        self._tentative.release()
        self._backup = Backup(self.layers)

    def reset_row(self, row: int) -> None:
        """Empty a row."""
        row = self._checked(row)
        self._settle()
        if held := self.max_length if row in self._torn else self._lengths[row]:
            with self._writing({row}):
                for state in self.layers:
                    state.reset_row(row, held)
                self._lengths[row] = 0
        self.histories[row] = History()
        self._tentative.drafts.pop(row, None)

    def copy_row(self, row: int, source: "Cache", source_row: int = 0) -> None:
        """Overwrite a row with `source_row` of `source`: this cache, or another for the model."""
        if not isinstance(source, Cache) or not source._is_for(self._config, len(self.layers)):
            raise InvalidArgument("source", "a cache made for the same model", repr(source))
        if source.kv_dtype != self.kv_dtype:
            expected = f"a cache with kv_dtype={self.kv_dtype!r}"
            raise InvalidArgument("source", expected, f"one with {source.kv_dtype!r}")
        row, source_row = self._checked(row), source._checked(source_row)
        self._settle()
        source._check_whole(source_row)
        if (length := source._lengths[source_row]) > self.max_length:
            raise InvalidArgument("max_length", f"room for {length} tokens", self.max_length)
        if source is self and source_row == row:
            return
        if row in self._torn or self._lengths[row] > length:
            self.reset_row(row)
        with self._writing({row}):
            for ours, theirs in zip(self.layers, source.layers, strict=True):
                ours.copy_row(row, theirs, source_row, length)
            self._lengths[row], self.histories[row] = length, source.histories[source_row].copy()
        self._in_graph |= source._in_graph and torch.is_grad_enabled()

    def can_trim(self, row: int, length: int) -> bool:
        """Return whether `trim` can do this. Recurrent state and a wrapped window need a mark."""
        return self.nearest_trim(row, length) == int(length)

    def nearest_trim(self, row: int, length: int) -> int:
        """Return the most tokens, up to `length`, that a `trim` can leave in a row."""
        held = self.length(row := self._checked(row))
        length = _integer("length", length, range(held + 1))
        if length == held or all(state.can_trim(held) for state in self.layers):
            return length
        marked = (mark.length for mark in self.histories[row].marks if mark.length <= length)
        return max([*marked, self._tentative.reach(row, length) or 0])

    @property
    def needs_marks(self) -> bool:
        """Whether a row, once it is long enough, can be trimmed only to a mark."""
        return not all(state.can_trim(sys.maxsize) for state in self.layers)

    def mark(self, row: int = 0) -> None:
        """Let `trim` come back to a row's present length, by copying the states that cannot rewind.

        The mark lasts until the row is reset or trimmed to fewer tokens. `generate` replaces a
        row's marks with its own.
        """
        self._check_whole(row := self._checked(row))
        history, held = self.histories[row], self._lengths[row]
        if held and all(mark.length < held for mark in history.marks):
            history.marks += (Mark(held, tuple(state.saved(row, held) for state in self.layers)),)

    def trim(self, row: int, length: int) -> None:
        """Rewind a row to its first `length` tokens. Raises ValueError unless `can_trim`."""
        if not self.can_trim(row, length):
            raise ValueError(
                "this cache cannot be trimmed, since recurrent state or a sliding window has "
                "overwritten what it would need; take a snapshot before the tokens to undo"
            )
        row, length = self._checked(row), int(length)
        if not length:
            return self.reset_row(row)
        self._check_whole(row)
        if length < self._lengths[row] and self._tentative.reach(row, length) == length:
            self._shorten(row, length)
            return self._settle()
        if length < (held := self._lengths[row]):
            ids, history = self.known_ids(row), self.histories[row]
            marks = tuple(mark for mark in history.marks if mark.length <= length)
            with self._writing({row}):
                for number, state in enumerate(self.layers):
                    if state.can_trim(held):
                        state.trim(row, held, length)
                    else:
                        state.rewind(row, held, length, marks[-1].layers[number])
                self._lengths[row], history.ids, history.marks = length, [*ids[:length]], marks

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """Surround one pass of up to 16 tokens a row, which runs without gradients.

        Until the next pass, `trim` can take a row back to any token of this one, or to its start.
        Copies of the row do not inherit that.
        """
        self._is_tentative = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_tentative = False

    @property
    def rolls_back(self) -> bool:
        """Whether `trim` reaches every token of a tentative pass, and not only its start.

        It is False with a recurrent `State` of a user's. It turns False once a user's mixer is
        found to overwrite one of the built-in states by itself.
        """
        return self._tentative.rolls_back

    @property
    def drafts_exactly(self) -> bool:
        """Whether boostr's layers give the same bits in a tentative pass as token by token."""
        return self._tentative.is_exact and computes_exactly(self.device, self.batch_size)

    @property
    def drafted_natively(self) -> bool:
        """Whether the latest tentative pass used only boostr's kernels."""
        return self._tentative.ran_natively()

    def draft(self, row: int) -> Draft | None:
        """Return a row's part in the latest tentative pass, unless the row has changed since."""
        return self._tentative.drafts.get(row)

    def forget_draft(self, draft: Draft) -> None:
        """Stop `trim` from reaching into a tentative pass. No trim into it may be postponed."""
        drafts = self._tentative.drafts
        self._tentative.drafts = {row: own for row, own in drafts.items() if own is not draft}

    def postpone_trim(self, row: int, length: int) -> bool:
        """Let a row of the latest tentative pass count as `length` tokens, and trim it on next use.

        Until then, another call may choose any other length in that pass. Returns False, and
        changes nothing, if the row has been trimmed or changed since, or cannot reach `length`.
        """
        row = self._checked(row)
        length = _integer("length", length, range(self.max_length + 1))
        draft = self._tentative.drafts.get(row)
        if draft is None or not length <= draft.held == draft.start + len(draft.columns):
            return False
        if length < draft.held and self._tentative.reach(row, length) != length:
            return False
        self._shorten(row, length)
        return True

    def snapshot(self, row: int = 0) -> "Cache":
        """Return a copy of a row for `restore`: a cache of one row, no longer than it must be."""
        return self._copy([row], max(self.length(row), 1))

    def restore(self, snapshot: "Cache", row: int = 0) -> None:
        """Put a row back as it was at a `snapshot`, which can be restored any number of times."""
        self.copy_row(row, snapshot)

    def reorder_rows(self, rows: Sequence[int]) -> None:
        """Make row i what `rows[i]` was, all at once and in place, as beam search needs."""
        if len(rows := [*map(self._checked, rows)]) != self.batch_size:
            raise InvalidArgument("rows", f"{self.batch_size} row numbers", rows)
        self._check_whole()
        if moved := {row: source for row, source in enumerate(rows) if row != source}:
            targets, sources = torch.tensor([*moved.items()], device=self.device).unbind(1)
            with self._writing({*moved}):
                for state in self.layers:
                    for tensor in state.used(max(self._lengths)).tensors():
                        tensor[targets] = tensor[sources]
                self._lengths = [self._lengths[row] for row in rows]
                self.histories = [self.histories[row].copy() for row in rows]

    def fork(self, *, max_length: int | None = None) -> "Cache":
        """Return an independent copy, with a capacity of `max_length` tokens if that is given."""
        max_length = self.max_length if max_length is None else max_length
        check_count("max_length", max_length)
        return self._copy(range(self.batch_size), max_length)

    def with_capacity(self, length: int) -> "Cache":
        """Return this cache if a row can hold `length` tokens, or else a larger copy."""
        if length <= self.max_length:
            return self
        return self.fork(max_length=max(length, 2 * self.max_length))

    def select(self, rows: Sequence[int] | Tensor) -> "Cache":
        """Return an independent copy of these rows, in this order. A row may repeat."""
        if not (chosen := [self._checked(row, "rows") for row in rows]):
            raise InvalidArgument("rows", "one or more row numbers", chosen)
        return self._copy(chosen, self.max_length)

    def detach(self) -> Self:
        """Cut the cache off from the autograd graph of the passes that filled it, in place."""
        self._settle()
        self._hold(tuple(state.map(Tensor.detach) for state in self.layers))
        self.replay.forget()
        return self

    def crosses_rope_switch(self, row: int, new: int) -> bool:
        """Return whether `new` more tokens leave a row on the other side of longrope's threshold
        from its keys, which must then be computed again. After a trim, that can be the short side.
        """
        limit, held = self._config.rope_switch_length, self._lengths[row]
        scaled_for = self.histories[row].scaled_for
        return limit is not None and held > 0 and (scaled_for > limit) != (held + new > limit)

    @contextmanager
    def prefilling(self, final_lengths: Sequence[int], last_only: bool = False) -> Iterator[None]:
        """Surround the chunks of a prompt, so that RoPE scales each as for the whole prompt.

        With `last_only`, a pass may return the hidden state of just its last token.
        """
        self._final_lengths, self._last_only = final_lengths, last_only
        try:
            yield
        finally:
            self._final_lengths, self._last_only = None, False

    def _hold(self, layers: tuple[State, ...]) -> None:
        self.layers = layers
        self._tentative, self._backup = Tentative(layers, self.device), Backup(layers)

    def _drafts_of(self, real: list[list[bool]]) -> dict[int, Draft]:
        """Describe the rows before a tentative pass, whose mask is `real`."""
        self._check_whole()
        self._tentative.open_journal()
        drafts = {}
        for row, (start, flags) in enumerate(zip(self._lengths, real, strict=True)):
            columns = [column for column, is_real in enumerate(flags) if is_real]
            drafts[row] = draft = Draft(start, columns, self.histories[row].scaled_for)
            draft.held = start + len(columns)
            if self._tentative.may_lack_journal:
                draft.saved = tuple(state.saved(row, start) for state in self.layers)
        return drafts

    def _shorten(self, row: int, length: int) -> None:
        """Set a row's length within its draft. `_settle` makes the tensors follow."""
        draft, history = self._tentative.drafts[row], self.histories[row]
        if row not in self._postponed:
            is_known = len(history.ids) == self._lengths[row]
            draft.ids = history.ids[draft.start :] if is_known else None
        if draft.ids is None:
            history.ids = []
        else:
            history.ids[draft.start :] = draft.ids[: length - draft.start]
        history.scaled_for = length if length > draft.start else draft.scaled_for
        self._lengths[row] = length
        self._postponed.add(row)

    def _settle(self) -> None:
        while self._postponed:
            self._torn.add(row := self._postponed.pop())
            length, history = self._lengths[row], self.histories[row]
            self._tentative.roll_back(self.layers, row, length)
            history.marks = tuple(mark for mark in history.marks if mark.length <= length)
            self._torn.remove(row)

    def _empty(self, batch: int, max_length: int) -> "Cache":
        layers = [state.resized(batch, max_length) for state in self.layers]
        return Cache(self._config, layers, batch, max_length, self.device, self.kv_dtype)

    def _copy(self, rows: Sequence[int], max_length: int) -> "Cache":
        other = self._empty(len(rows), max_length)
        for target, row in enumerate(rows):
            other._in_graph = False  # no pass has saved these tensors yet
            other.copy_row(target, self, row)
        return other

    @contextmanager
    def _advancing(
        self, tokens: Tensor, mask: Tensor | None, builds_graph: bool
    ) -> Iterator[list[int]]:
        """Surround a forward pass over tokens [B, S], and give the lengths that it will leave."""
        self._check_whole()
        counts = [tokens.shape[1]] * self.batch_size
        if mask is not None and has_values(mask):
            counts = mask.sum(1).tolist()
        lengths = [length + count for length, count in zip(self._lengths, counts, strict=True)]
        if max(lengths) > self.max_length:
            expected = f"room for {max(lengths)} tokens"
            raise InvalidArgument("cache", expected, f"one with max_length {self.max_length}")
        layers, in_graph = self.layers, self._in_graph
        past = [(len(history.ids), history.scaled_for) for history in self.histories]
        self._leave_graph(builds_graph)
        self._tentative.drafts, self._backup.is_saved = {}, False
        self._torn = set(range(self.batch_size))
        if tokens.dim() == 2 and not torch.compiler.is_compiling() and has_values(tokens):
            # One token on a GPU stays a tensor, so that a decode step never waits for the device.
            is_step = tokens.is_cuda and tokens.shape[1] == 1
            rows: Any = [[token] for token in tokens.clone()] if is_step else tokens.tolist()
            if mask is not None:
                rows = map(itertools.compress, rows, mask.tolist())
            for history, ids in zip(self.histories, rows, strict=True):
                history.ids += ids
        for row, length in enumerate(self._final_lengths or lengths):
            if counts[row]:
                self.histories[row].scaled_for = length
        try:
            yield lengths
        except BaseException:
            self._tentative.drafts = {}
            if self.layers is not layers:  # the pass wrote to clones
                self._hold(layers)
                self.replay.forget()
                self._in_graph = in_graph
            elif not self._backup.restore(self._lengths, lengths):
                raise
            for history, (count, scaled_for) in zip(self.histories, past, strict=True):
                history.ids, history.scaled_for = history.ids[:count], scaled_for
            self._torn = set()
            raise
        self._lengths, self._torn = lengths, set()

    @contextmanager
    def _writing(self, rows: set[int]) -> Iterator[None]:
        """Surround an edit of these rows, which stay torn if it is interrupted."""
        if self._in_graph:
            self._leave_graph(torch.is_grad_enabled())
        self._torn |= rows
        for row in rows:
            self._tentative.drafts.pop(row, None)
        yield
        self._torn -= rows

    def _leave_graph(self, builds_graph: bool) -> None:
        """Writes are in place, so clone the tensors first if a backward pass may need them."""
        if builds_graph or self._in_graph:
            with torch.inference_mode(False), torch.set_grad_enabled(builds_graph):
                self._hold(tuple(state.map(Tensor.clone) for state in self.layers))
            self.replay.forget("gradients are enabled")
        self._in_graph = builds_graph

    def _is_for(self, config: Config, layers: int) -> bool:
        return (self._config is config or self._config == config) and len(self.layers) == layers

    def _checked(self, row: int | Tensor, arg: str = "row") -> int:
        return _integer(arg, row, range(-self.batch_size, self.batch_size)) % self.batch_size

    def _check_whole(self, row: int | None = None) -> None:
        self._settle()
        if self._torn and (row is None or row in self._torn):
            raise RuntimeError(
                "this cache was left half advanced by a forward pass that failed or was "
                "interrupted; reset it, restore a snapshot, or start from an earlier fork"
            )


def parse_kv_dtype(kv_dtype: object) -> str | None:
    """Return "int8", or None for the model's own dtype. Raises ValueError for anything else."""
    name = str(kv_dtype).removeprefix("torch.")
    if kv_dtype is not None and name not in ("int8", "auto"):
        raise ValueError(f"kv_dtype must be int8, or auto for the model's dtype, not {kv_dtype!r}")
    return name if name == "int8" else None


def _integer(arg: str, value: Any, allowed: range) -> int:
    """Return an integer of Python, NumPy or torch as an int, or raise InvalidArgument."""
    number = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) not in allowed:
        raise InvalidArgument(arg, f"an integer from 0 to {allowed[-1]}", repr(value))
    return int(number)


def _what_fits(layers: Sequence[State], batch: int, max_length: int, free: int) -> str:
    def size(rows: int, length: int) -> int:
        return bytes_of(state.resized(rows, length) for state in layers)

    length = bisect.bisect_right(range(1, max_length), free, key=lambda n: size(batch, n))
    rows = free // size(1, max_length)
    hints = [f"max_length={length}"] * (length > 0) + [f"a batch of {rows}"] * (rows > 0)
    return f"{' or '.join(hints)} would fit" if hints else "use fewer rows, and shorter ones"
