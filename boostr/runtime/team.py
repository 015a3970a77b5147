"""Ranks that work in step, and the small Python values that they exchange to stay so."""

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from boostr.errors import RankError
from boostr.runtime.lifelines import Lifelines

T = TypeVar("T")

_FRAME, _HEADER = 256, 8  # bytes: a value that fits in a frame takes a single collective
_TIMEOUT = timedelta(days=20)  # a slow rank is no error, and lifelines notice a dead one


class Team:
    """Some ranks, with a gloo group of their own. Every one of them makes the same calls on it.

    Values are pickled and stay on the host, so no call waits for a card. Each call has a `topic`,
    such as "generate". Ranks that meet with different topics all get a RankError.

    Attributes:
        members: Their ranks in the default group.
        rank: This process's place among the members. The first is the team's leader.
    """

    def __init__(self, members: Sequence[int] = (0,), rank: int = 0, store: Any = None) -> None:
        """Without arguments, make the team of a single process, which needs no group."""
        self.members, self.rank, self.size = tuple(members), rank, len(members)
        self.lifelines: Lifelines | None = None
        self._name = ",".join(map(str, members))
        self._lock = threading.Lock()
        self._broken: str | None = None  # why the team cannot be used any more
        self._group: Any = None
        if self.size > 1:
            own = dist.PrefixStore(self._name, store)  # type: ignore[attr-defined]
            self._group = dist.ProcessGroupGloo(own, rank, self.size, _TIMEOUT)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: object) -> "Team":
        return self

    def gather(self, value: T, topic: str = "") -> list[T]:
        """Return every rank's value, in order. This also serves as a barrier."""
        if self.size == 1:
            return [value]
        said = [pickle.loads(data) for data in self._exchange(pickle.dumps((topic, value)))]
        for rank, (other, _) in zip(self.members, said, strict=True):
            if other != said[0][0]:
                raise RankError(
                    f"the ranks are out of step: rank {self.members[0]} is at {said[0][0]!r}, and "
                    f"rank {rank} at {other!r}; every rank must make the same calls in one order"
                )
        return [value for _, value in said]

    def broadcast(self, value: T, topic: str = "") -> T:
        """Return the leader's value. The others' values are ignored."""
        values = self.gather(value if self.rank == 0 else None, topic)
        return value if self.rank == 0 else values[0]  # type: ignore[return-value]

    def same(self, value: T, what: str) -> T:
        """Return `value`, or raise ValueError on every rank if theirs are not all equal."""
        values = self.gather(value, what)
        for rank, other in zip(self.members[1:], values[1:], strict=True):
            if other != values[0]:
                raise ValueError(
                    f"{what} must be the same on every rank, but rank {self.members[0]} has "
                    f"{values[0]!r:.200} and rank {rank} has {other!r:.200}"
                )
        return value

    @contextmanager
    def all_or_none(self, topic: str = "") -> Iterator[None]:
        """Run a block that has no collectives. If it raises on any rank, it raises on all.

        A rank with no error of its own gets a copy of the first one. The team stays usable.
        """
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                self.gather(portable(error), topic)
            raise
        for rank, theirs in zip(self.members, self.gather(None, topic), strict=True):
            if isinstance(theirs, BaseException):
                theirs.add_note(f"This error was raised on rank {rank}.")
                raise theirs

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has collectives, so that no rank is left waiting in one.

        An error that every rank raises alike is an ordinary error. One that only some raise ends
        the run, even if it is caught. A collective's error about a dead rank becomes a RankError.
        """
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            if (lines := self.lifelines) is None or self.size == 1:
                raise
            text = described(error)
            others = lines.compare_errors(self._name, self.members, text)
            if others is None:
                is_echo = isinstance(error, RuntimeError) and not isinstance(error, RankError)
                if is_echo and text not in str(lines.failure):
                    raise RankError(lines.failure or text) from error
            elif any(other != text for other in others):
                self._broken = f"the ranks are out of step, since they failed differently ({text})"
            raise

    def watch(self, lifelines: Lifelines) -> None:
        self.lifelines = lifelines
        lifelines.passes[self._name] = 0

    def count_pass(self) -> None:
        """Note a pass of a split model, so that the run ends if a rank has exited before it."""
        if self.lifelines is not None:
            self.lifelines.passes[self._name] += 1

    def close(self, reason: str) -> None:
        self._broken, self._group = reason, None

    def _exchange(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes. What does not fit in the frames is broadcast afterwards."""
        if reason := (self.lifelines and self.lifelines.failure) or self._broken:
            raise RankError(reason)
        room = _FRAME - _HEADER
        frame = bytearray((len(data).to_bytes(_HEADER) + data[:room]).ljust(_FRAME))
        frames = bytearray(self.size * _FRAME)
        try:
            with self._lock:
                rows = [*_as_tensor(frames).view(self.size, _FRAME)]
                self._group.allgather([rows], [_as_tensor(frame)]).wait()
                said = []
                for rank in range(self.size):
                    frame = frames[rank * _FRAME : (rank + 1) * _FRAME]
                    rest = bytearray(max(int.from_bytes(frame[:_HEADER]) - room, 0))
                    if rest:
                        rest[:] = data[room:] if rank == self.rank else rest
                        self._group.broadcast(_as_tensor(rest), rank).wait()
                    said.append(bytes(frame[_HEADER:] + rest))  # pickle ignores the padding
                return said
        except RuntimeError as error:
            if self.lifelines is None:
                raise RankError(f"a rank was lost while the ranks were joining: {error}") from None
            raise self.lifelines.lost(self.members, error) from None


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000].removesuffix(": ")


def portable(error: BaseException) -> BaseException:
    """Return a copy of an error that can be sent to another rank."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RankError(described(error))


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
