"""What a model remembers of the tokens it has read."""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from boostr.models.config import Config
from boostr.ops import InvalidArgument
from boostr.ops.arguments import check_count, has_values
from boostr.runtime.memory import allocate, require_memory
from boostr.runtime.replay import Replay


@dataclass(eq=False)
class State:
    """One layer's part of a cache. A subclass is a dataclass. Its tensors have the batch first."""

    def tensors(self) -> list[Tensor]:
        return list(self._named().values())

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return dataclasses.replace(self, **{n: change(t) for n, t in self._named().items()})

    def resized(self, batch: int, max_length: int) -> Self:
        """A state of the same kind that holds nothing. Its tensors may be on any device."""
        return self.map(lambda tensor: tensor.new_empty(batch, *tensor.shape[1:], device="meta"))

    def used(self, length: int) -> Self:
        """Views of the parts that hold anything after `length` tokens."""
        return self

    def _windows(self) -> set[int]:
        """The sizes of the rings in it, for which a pass must work out slots."""
        return set()

    def _named(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


@dataclass(eq=False)
class JointState(State):
    """Of a block with several mixers. It has the attributes of all its parts."""

    parts: tuple[State, ...]

    def __getattr__(self, name: str) -> Any:
        for part in vars(self).get("parts", ()):
            if name in vars(part):
                return getattr(part, name)
        raise AttributeError(f"no part of this layer's state has {name!r}")

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(tuple(part.map(change) for part in self.parts))

    def resized(self, batch: int, max_length: int) -> Self:
        return type(self)(tuple(part.resized(batch, max_length) for part in self.parts))

    def used(self, length: int) -> Self:
        return type(self)(tuple(part.used(length) for part in self.parts))

    def _windows(self) -> set[int]:
        return {window for part in self.parts for window in part._windows()}


class Cache:
    """The state of each layer, and a length for each row. Pads take no room and are not counted.

    A forward pass advances it in place. It serves one thread at a time.
    """

    def __init__(
        self,
        config: Config,
        layers: Sequence[State],
        batch: int,
        max_length: int,
        device: torch.device,
    ) -> None:
        """`layers` give only shapes and dtypes; the memory is allocated here."""
        what = f"a cache for {batch} {'row' if batch == 1 else 'rows'} of {max_length:,} tokens"
        require_memory(
            what, bytes_of(layers), device, lambda free: _cure(layers, batch, max_length, free)
        )
        self.layers = _zeroed(layers, device)
        self.max_length = max_length
        self.device = device
        self.replay = Replay()
        self._config = config  # of the model that it is for
        self._lengths = [0] * batch  # on the host, so that no check waits for a device
        self._windows = sorted({window for state in layers for window in state._windows()})
        self._horizon: Sequence[int] | None = None
        self._in_graph = False  # whether a backward pass may still need the tensors as they are
        self._torn = False  # whether a pass stopped with only some layers advanced
        # With one row: its ids, by which generation knows a history that is passed again; whether
        # it has answered here; and whether the latest prompt was a chat's.
        self._ids: list[int | Tensor] = []
        self._has_answer = self._in_answer = False

    def __repr__(self) -> str:
        return f"Cache(lengths={self._lengths}, max_length={self.max_length})"

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    @property
    def lengths(self) -> Tensor:
        """The number of tokens in each row: [B], int64, on the CPU."""
        return torch.tensor(self._lengths, device="cpu")

    def fork(self, *, max_length: int | None = None) -> "Cache":
        """An independent copy, with room for `max_length` tokens if that is given."""
        max_length = self.max_length if max_length is None else max_length
        check_count("max_length", max_length)
        return self._copy(range(len(self._lengths)), max_length)

    def select(self, rows: Sequence[int] | Tensor) -> "Cache":
        """An independent copy of these rows, in this order. A row may repeat."""
        batch = len(self._lengths)
        chosen = rows.tolist() if isinstance(rows, Tensor) else list(rows)
        if not chosen or any(type(row) is not int or not -batch <= row < batch for row in chosen):
            raise InvalidArgument("rows", f"one or more row numbers below {batch}", chosen)
        return self._copy(chosen, self.max_length)

    def detach(self) -> Self:
        """Cut the cache off from the graph of the passes that filled it, in place."""
        self.layers = tuple(state.map(Tensor.detach) for state in self.layers)
        self.replay.forget()
        return self

    def _copy(self, rows: Sequence[int], max_length: int) -> "Cache":
        layers = [state.resized(len(rows), max_length) for state in self.layers]
        copy = Cache(self._config, layers, len(rows), max_length, self.device)
        for target, row in enumerate(rows):
            copy._put(target, self, row)
        copy._in_graph = any(t.requires_grad for state in copy.layers for t in state.tensors())
        if len(rows) == len(self._lengths) == 1:
            copy._ids, copy._has_answer, copy._in_answer = (
                [*self._ids],
                self._has_answer,
                self._in_answer,
            )
        return copy

    def _note_ids(self, tokens: Tensor, mask: Tensor | None) -> None:
        """Those of a pass [B, S]. One token on a GPU stays a tensor, so nothing waits for it."""
        if (
            len(tokens) == 1
            and tokens.dim() == 2
            and not torch.compiler.is_compiling()
            and has_values(tokens)
        ):
            row = tokens[0] if mask is None else tokens[0][mask[0]]
            self._ids += [row.clone()] if row.is_cuda and len(row) == 1 else row.tolist()

    def _known_ids(self) -> list[int]:
        """Those in its one row, or none if it was filled in some other way."""
        return [int(token) for token in self._ids] if [len(self._ids)] == self._lengths else []

    def _put(self, row: int, source: "Cache", source_row: int = 0) -> None:
        """Overwrite a row with one from another cache of the same model."""
        source._check_whole()
        length = source._lengths[source_row]
        if length > self.max_length:
            raise InvalidArgument("max_length", f"room for {length} tokens", self.max_length)
        for ours, theirs in zip(self.layers, source.layers, strict=True):
            pairs = zip(ours.used(length).tensors(), theirs.used(length).tensors(), strict=True)
            for target, values in pairs:
                target[row] = values[source_row]
        self._lengths[row] = length

    @contextmanager
    def _expecting(self, lengths: Sequence[int]) -> Iterator[None]:
        """Give the lengths that rows will have once a prompt, read in slices, is all in."""
        self._horizon = lengths
        try:
            yield
        finally:
            self._horizon = None

    @contextmanager
    def _advancing(self, counts: Sequence[int], builds_graph: bool) -> Iterator[None]:
        """Surrounds a pass that adds `counts` tokens to the rows."""
        self._check_whole()
        lengths = [length + count for length, count in zip(self._lengths, counts, strict=True)]
        if max(lengths) > self.max_length:
            expected = f"room for {max(lengths)} tokens"
            raise InvalidArgument("cache", expected, f"one with max_length {self.max_length}")
        if builds_graph or self._in_graph:  # layers write in place, so give them copies
            with torch.inference_mode(False), torch.set_grad_enabled(builds_graph):
                self.layers = tuple(state.map(Tensor.clone) for state in self.layers)
            self.replay.forget("gradients are enabled")
        self._in_graph, self._torn = builds_graph, True
        yield
        self._lengths, self._torn = lengths, False

    def _check_whole(self) -> None:
        if self._torn:
            raise RuntimeError(
                "this cache was left half advanced by a forward pass that failed or was "
                "interrupted; start from a new one, or from an earlier fork"
            )


def bytes_of(layers: Iterable[State]) -> int:
    return sum(tensor.nbytes for state in layers for tensor in state.tensors())


def _cure(layers: Sequence[State], batch: int, max_length: int, free: int) -> str:
    def size(rows: int, length: int) -> int:
        return bytes_of(state.resized(rows, length) for state in layers)

    length = bisect.bisect_right(range(1, max_length), free, key=lambda n: size(batch, n))
    rows = free // size(1, max_length)
    cures = [f"max_length={length}"] * (length > 0) + [f"a batch of {rows}"] * (rows > 0)
    return f"{' or '.join(cures)} would fit" if cures else "use fewer rows, and shorter ones"


def _zeroed(layers: Sequence[State], device: torch.device) -> tuple[State, ...]:
    with torch.inference_mode(False):  # such tensors could not be written outside that mode
        if device.type != "cpu":
            return tuple(s.map(lambda t: torch.zeros_like(t, device=device)) for s in layers)
        specs = [(tensor.shape, tensor.dtype) for state in layers for tensor in state.tensors()]
        zeros = iter(allocate(specs))  # pages that are never reached cost no memory
        return tuple(state.map(lambda _: next(zeros)) for state in layers)
