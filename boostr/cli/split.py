"""Runs a command on every rank of a split model, so that it prints and ends as one process."""

import functools
import itertools
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast

from boostr.cli import ctrl_c, terminal
from boostr.cli.flags import Command
from boostr.errors import RankError
from boostr.interrupts import handling

if TYPE_CHECKING:  # a command that is not split may have work to do while it imports torch
    from boostr.runtime.team import Team

T = TypeVar("T")

_INTERRUPTED = "a rank was interrupted"
_team: "Team | None" = None  # while a command runs on several ranks


def on_every_rank(command: Command) -> Command:
    """With --tensor-parallel, join the other ranks for the command. Only the first one prints.

    Without that flag, or for a command that lacks it, say that torchrun only repeats the command.
    """

    @functools.wraps(command)
    def run(**given: Any) -> None:
        if not given.get("tensor_parallel"):
            _warn_of_copies(can_split="tensor_parallel" in given)
            return command(**given)
        with _joined(given):
            command(**given)

    return cast(Command, run)


def is_follower() -> bool:
    """Return whether another rank reads the command's input and writes its output."""
    return _team is not None and _team.rank > 0


def gathered(value: T, topic: str) -> list[T]:
    return [value] if _team is None else _team.gather(value, topic)


def leaders(value: T, topic: str) -> T:
    """Return the first rank's value."""
    return value if _team is None else _team.broadcast(value, topic)


def leaders_items(items: Iterable[T], topic: str) -> Iterator[T]:
    """Yield the first rank's items, each when it is asked for. Its error is raised on all."""
    if _team is None:
        yield from items
        return
    each = iter(items)
    while True:
        with _team.all_or_none(topic):
            own = [*itertools.islice(each, 1)]
        if not (one := _team.broadcast(own, topic)):
            return
        yield one[0]


def passing_on_sigterm() -> AbstractContextManager[None]:
    """Return a block in which a follower leaves it to the first rank to stop in good order."""
    assert _team is not None and _team.lifelines is not None
    lines = _team.lifelines
    return handling([signal.SIGTERM], lambda *_: lines.ask_to_stop(0))


def on_sigterm_elsewhere(stop: Callable[[], object]) -> None:
    """Have a SIGTERM that another rank passes on call `stop`, and not end this process."""
    if _team is not None and _team.lifelines is not None:
        _team.lifelines.on_stop = stop


@contextmanager
def printing_once(team: "Team") -> Iterator[None]:
    """Let only the first rank print. An error ends all the ranks, and one of them shows it."""
    from boostr.runtime.lifelines import PATIENCE_SECONDS
    from boostr.runtime.team import described

    try:
        with terminal.muted() if team.rank else nullcontext():
            yield
    except Exception as error:
        if (lines := team.lifelines) is None:
            raise
        # Most errors arise on every rank, and it is enough for the first one to show them.
        patience = PATIENCE_SECONDS if team.rank else 1 if isinstance(error, RankError) else 0
        if lines.await_failure(patience) and lines.is_reported:
            raise SystemExit(1) from None
        lines.fail(f"rank {team.rank} raised {described(error)}", silently=True)
        raise


def _warn_of_copies(*, can_split: bool) -> None:
    count = os.environ.get("WORLD_SIZE", "1")
    if "TORCHELASTIC_RUN_ID" in os.environ and count != "1" and os.environ.get("RANK") == "0":
        remedy = "add --tensor-parallel to split the model" if can_split else "one is enough"
        terminal.note(f"warning: each of torchrun's {count} ranks runs this alone; {remedy}")


@contextmanager
def _joined(given: Mapping[str, Any]) -> Iterator[None]:
    global _team
    from boostr.checkpoint.loading import parse_device
    from boostr.runtime import ranks

    team = ranks.join(parse_device(given["device"]))
    if (lines := team.lifelines) is None:
        terminal.note("warning: --tensor-parallel needs several ranks; start them with torchrun")
        yield
        return
    interrupt = functools.partial(lines.fail, _INTERRUPTED, silently=True)
    lines.on_failure.append(lambda error: str(error) == _INTERRUPTED and ctrl_c.exit_now())
    ctrl_c.before_exit.append(interrupt)
    _team = team
    try:
        with printing_once(team):
            yield
    except KeyboardInterrupt:
        interrupt()
        raise
    finally:
        _team = None
    if lines.failure is not None:
        raise SystemExit(1)
