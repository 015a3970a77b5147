"""Lets code deep inside a step make the same decision on every rank of a split model.

The ranks must make passes of the same shapes in the same order. But their free memory, the sizes
of their shares, their clocks and their recorded steps all differ. So a decision that rests on one
of those goes through a function here. Each is a collective within `among`, and must be reached by
every rank. Elsewhere it just returns its argument.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from boostr.runtime.team import ALONE, Team, current

T = TypeVar("T")


def team() -> Team:
    """Return the ranks with which this thread is working in step."""
    return current.team


@contextmanager
def among(ranks: Team) -> Iterator[None]:
    before, current.team = current.team, ranks
    try:
        yield
    finally:
        current.team = before


def leaders(value: T, topic: str) -> T:
    return current.team.broadcast(value, topic)


def least(value: int, topic: str) -> int:
    return min(current.team.gather(value, topic))


def most(value: int, topic: str) -> int:
    return max(current.team.gather(value, topic))


def everywhere(is_true: bool, topic: str) -> bool:
    return all(current.team.gather(is_true, topic))


def anywhere(is_true: bool, topic: str) -> bool:
    return any(current.team.gather(is_true, topic))


def confirm(error: BaseException) -> None:
    """Call this before going on after an error. Raises RankError unless every rank has it."""
    current.team.confirm(error)


@contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, for an error that every rank has."""
    try:
        yield
    except kinds as error:
        confirm(error)


def all_or_none(topic: str) -> AbstractContextManager[None]:
    """As `Team.all_or_none`. Inside the block, each rank decides for itself."""
    return nullcontext() if current.team is ALONE else _all_or_none(topic)


@contextmanager
def _all_or_none(topic: str) -> Iterator[None]:
    with current.team.all_or_none(topic), among(ALONE):
        yield
