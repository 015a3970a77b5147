"""Ranks that work in step, and the small Python values that they exchange to stay so."""

import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from boostr.errors import RankError
from boostr.runtime.lifelines import Lifelines, awaiting

T = TypeVar("T")

_FRAME, _HEADER = 256, 8  # bytes: a value that fits in a frame takes a single collective
_SHARED_BY = "_shared_by"  # an error's attribute: the teams whose ranks all raise it
_TIMEOUT = timedelta(days=20)  # a slow rank is no error, and lifelines notice a dead one


@dataclass
class Reservation:
    """A thread that has a team to itself. Two threads' collectives would get mixed up."""

    thread: threading.Thread
    is_ending: bool = False  # if so, other threads wait for it, and are not refused


class Team:
    """Some ranks, with a gloo group of their own. Every one of them makes the same calls on it.

    Values are pickled and stay on the host, so no call waits for a card. Each call has a `topic`,
    such as "generate". Ranks that meet with different topics all get a RankError.

    Attributes:
        members: Their ranks in the default group.
        rank: This process's place among the members. The first is the team's leader.
        turn: A thread holds it through a step of several collectives.
        reservation: Set while an `Engine` runs on these ranks.
    """

    def __init__(self, members: Sequence[int] = (0,), rank: int = 0, store: Any = None) -> None:
        """Without arguments, make the team of a single process, which needs no group."""
        self.members, self.rank, self.size = tuple(members), rank, len(members)
        self.lifelines: Lifelines | None = None
        self.turn = threading.RLock()
        self.reservation: Reservation | None = None
        self._name = ",".join(map(str, members))
        self._lock = threading.Lock()
        self._broken: str | None = None  # why the team cannot be used any more
        self._group: Any = None
        if self.size > 1:
            own = dist.PrefixStore(self._name, store)  # type: ignore[attr-defined]
            self._group = dist.ProcessGroupGloo(own, rank, self.size, _TIMEOUT)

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
        self.same_values({what: value}, what)
        return value

    def same_values(self, own: Mapping[str, object], topic: str) -> None:
        """As `same`, for several values by name. The error names the first that differs."""
        first, *others = self.arrive(own, topic)
        for rank, other in zip(self.members[1:], others, strict=True):
            for name in (name for name in first if first[name] != other.get(name)):
                raise ValueError(
                    f"{name} must be the same on every rank, but rank {self.members[0]} has "
                    f"{first[name]!r:.200} and rank {rank} has {other.get(name)!r:.200}"
                )

    def arrive(self, value: T, topic: str) -> list[T]:
        """As `gather`, at the start of a call, which a program may not have made on every rank."""
        with awaiting(self.members[self.rank], topic) if self.size > 1 else nullcontext():
            return self.gather(value, topic)

    @contextmanager
    def all_or_none(self, topic: str = "") -> Iterator[None]:
        """Run a block that has no collectives. If it raises on any rank, it raises on all.

        A rank with no error of that type gets a copy of the first one. The team stays usable.
        """
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                first = self._first_error(portable(error), topic)
                if first and type(first) is not type(error) and isinstance(error, Exception):
                    raise first from error
                self._note_shared(error)
            raise
        if (first := self._first_error(None, topic)) is not None:
            raise first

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
            if not self._is_shared(error) and self.lifelines and (cause := self.lifelines.failure):
                is_echo = isinstance(error, RuntimeError) and not isinstance(error, RankError)
                if is_echo and described(error) not in cause:
                    raise RankError(cause) from error
            raise

    def confirm(self, error: BaseException) -> None:
        """Call this before going on after an error. Raises RankError unless every rank has it."""
        if self.size > 1 and isinstance(error, RankError):
            raise error
        if not self._is_shared(error):
            raise RankError(self._failure() or described(error)) from error

    def watch(self, lifelines: Lifelines) -> None:
        self.lifelines = lifelines
        lifelines.passes[self._name] = 0

    def count_pass(self) -> None:
        """Note a pass of a split model, so that the run ends if a rank has exited before it."""
        self._await_reservation()
        if self.lifelines is not None:
            self.lifelines.passes[self._name] += 1

    def close(self, reason: str) -> None:
        self._broken, self._group = reason, None

    def _failure(self) -> str | None:
        return (self.lifelines.failure if self.lifelines else None) or self._broken

    def _first_error(self, own: object, topic: str) -> BaseException | None:
        for rank, error in zip(self.members, self.gather(own, topic), strict=True):
            if isinstance(error, BaseException):
                error.add_note(f"This error was raised on rank {rank}.")
                vars(error).pop(_SHARED_BY, None)
                self._note_shared(error)
                return error
        return None

    def _note_shared(self, error: BaseException) -> None:
        vars(error).setdefault(_SHARED_BY, set()).add(self._name)

    def _is_shared(self, error: BaseException) -> bool:
        """Return whether every rank raises this error. If not, the team cannot be used again."""
        if self.lifelines is None or self.size == 1 or self._name in getattr(error, _SHARED_BY, ()):
            return True
        text = described(error)
        if (others := self.lifelines.compare_errors(self._name, self.members, text)) is None:
            return False
        if any(other != text for other in others):
            self._broken = f"the ranks are out of step, since they failed differently ({text})"
            return False
        self._note_shared(error)
        return True

    def _await_reservation(self) -> None:
        if (held := self.reservation) is None or current.team is self:
            return
        if not held.is_ending or held.thread is threading.current_thread():
            raise RuntimeError(
                "an Engine is running on the ranks of this split model, and nothing else can use "
                "them meanwhile; ask that engine, or first close it on every rank"
            )
        held.thread.join()

    def _exchange(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes. What does not fit in the frames is broadcast afterwards."""
        self._await_reservation()
        if reason := self._failure():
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


ALONE = Team()  # the team of a process that works by itself


class _Current(threading.local):
    team = ALONE  # with which this thread is working in step: see `agreement`


current = _Current()


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000].removesuffix(": ")


class _Portable:
    def __init__(self, error: BaseException) -> None:
        data = b""
        with suppress(Exception):
            data = pickle.dumps(error)
        bases = [kind for kind in type(error).__mro__ if kind.__module__ == "builtins"]
        self._parts = data, bases, described(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, self._parts


def portable(error: BaseException) -> object:
    """Return what arrives on another rank as a copy of this error.

    If it cannot be pickled, or that rank lacks its class, the copy has the nearest built-in class.
    """
    return _Portable(error)


def _rebuilt(data: bytes, bases: Sequence[type], text: str) -> object:
    with suppress(Exception):
        return pickle.loads(data)
    for kind in bases:
        with suppress(TypeError):  # it takes other arguments
            return kind(text)
    return RankError(text)


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
