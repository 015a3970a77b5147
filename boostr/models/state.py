"""The part of a cache that belongs to one layer."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor


@dataclass(eq=False)
class State:
    """One layer's tensors in a cache. Subclass it as a dataclass of tensors with the batch first.

    Tensors of a fixed size need no further code. If they grow with the sequence, override
    `resized` and `used`; if they can be rewound, also `can_trim` and `trim`. An empty row is all
    zeros. In the methods, `held` is the number of tokens that the row holds before the call.
    """

    def tensors(self) -> list[Tensor]:
        """Return all the tensors, in the order of the fields."""
        return list(self._named().values())

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return a state of the same kind, with `change` applied to each tensor."""
        return dataclasses.replace(self, **{n: change(t) for n, t in self._named().items()})

    def resized(self, batch: int, max_length: int) -> Self:
        """Return a state with the shapes for another batch size and capacity, and no values."""
        return self.map(lambda tensor: tensor.new_empty(batch, *tensor.shape[1:], device="meta"))

    def used(self, length: int) -> Self:
        """Return a state of the same kind, with views of what the first `length` tokens write."""
        return self

    def reset_row(self, row: int, held: int) -> None:
        """Empty a row."""
        for tensor in self.used(held).tensors():
            tensor[row] = 0

    def copy_row(self, row: int, source: Self, source_row: int, length: int) -> None:
        """Write a row of `length` tokens from `source` over a row that holds no more than that."""
        pairs = zip(self.used(length).tensors(), source.used(length).tensors(), strict=True)
        for target, values in pairs:
            if target.shape[1:] != values.shape[1:]:
                name = type(self).__name__
                raise TypeError(f"{name} grows with max_length, so it needs `resized` and `used`")
            target[row] = values[source_row]

    def can_trim(self, held: int) -> bool:
        """Return whether a row can go back to an earlier token. Recurrent state cannot."""
        return False

    def trim(self, row: int, held: int, length: int) -> None:
        """Rewind a row to its first `length` tokens. It is called only if `can_trim`."""
        raise NotImplementedError

    def saved(self, row: int, held: int) -> "State":
        """Return a copy of a row for `rewind`, with no tensors if `trim` will always do."""
        if self.can_trim(sys.maxsize):
            return State()
        return self.used(held).map(lambda tensor: tensor[row : row + 1].clone())

    def rewind(self, row: int, held: int, length: int, saved: Any) -> None:
        """Put a row back to its first `length` tokens, which is where it was `saved`."""
        if self.can_trim(held):
            return self.trim(row, held, length)
        self.reset_row(row, held)
        self.copy_row(row, saved, 0, length)

    def _in_int8(self) -> "State":
        """Return the shapes of this state with any keys and values in eight bits."""
        return self

    def _windows(self) -> set[int]:
        """Return the sizes of its sliding windows, for which a step must work out ring slots."""
        return set()

    def _by_slot(self) -> list[Tensor]:
        """Return its tensors as [B, heads, slots, width], if a token writes just its own slot."""
        return []

    def _leaves(self) -> list["State"]:
        """Return the state of each mixer."""
        return [self]

    def _is_built_in(self) -> bool:
        return type(self).__module__.partition(".")[0] == "boostr"

    def _named(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


@dataclass(eq=False)
class JointState(State):
    """The state of a block with several mixers, or none. It has the attributes of all its parts."""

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

    def reset_row(self, row: int, held: int) -> None:
        for part in self.parts:
            part.reset_row(row, held)

    def copy_row(self, row: int, source: Self, source_row: int, length: int) -> None:
        for ours, theirs in zip(self.parts, source.parts, strict=True):
            ours.copy_row(row, theirs, source_row, length)

    def can_trim(self, held: int) -> bool:
        return all(part.can_trim(held) for part in self.parts)

    def trim(self, row: int, held: int, length: int) -> None:
        for part in self.parts:
            part.trim(row, held, length)

    def saved(self, row: int, held: int) -> State:
        return JointState(tuple(part.saved(row, held) for part in self.parts))

    def rewind(self, row: int, held: int, length: int, saved: Any) -> None:
        for ours, theirs in zip(self.parts, saved.parts, strict=True):
            ours.rewind(row, held, length, theirs)

    def _in_int8(self) -> State:
        return JointState(tuple(part._in_int8() for part in self.parts))

    def _windows(self) -> set[int]:
        return {window for part in self.parts for window in part._windows()}

    def _leaves(self) -> list[State]:
        return [leaf for part in self.parts for leaf in part._leaves()]


def bytes_of(layers: Iterable[State]) -> int:
    return sum(tensor.nbytes for state in layers for tensor in state.tensors())
