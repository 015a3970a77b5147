"""Keeps the ranks of a split model in step, when each of them makes the same call.

Ranks that disagree about a pass would hang in it, or compute nonsense. So they meet on the host
before each step, and compare what they were given and how far they have come.
"""

import json
import operator
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from typing import Any, TypeVar

import torch

from boostr.checkpoint.teamwork import team_of
from boostr.data.rendering import at_time
from boostr.errors import RankError
from boostr.generation.options import GIVEN
from boostr.generation.request import Request, ScoreRequest
from boostr.interrupts import interrupt_deferred
from boostr.models import Cache, Decoder
from boostr.models.decoder import unwrapped
from boostr.models.parallel import group_of
from boostr.runtime import agreement
from boostr.runtime.lifelines import awaiting
from boostr.runtime.team import Team

T = TypeVar("T")

_TOPIC = "generation"
_INTERRUPTED = -1  # in place of a checksum
_COMPARED_AS_IDS = "tools", "template_args"  # these options matter through the prompt


def lockstep_of(model: Decoder) -> "Lockstep | None":
    return None if group_of(model) is None else Lockstep(model)


def shared_time(model: Decoder) -> datetime | None:
    """Return the leader's time, for a template that prints it, or None for an unsplit model."""
    if (team := team_of(unwrapped(model))).size == 1:
        return None
    with team.turn, interrupt_deferred() as signals, awaiting(team.members[team.rank], _TOPIC):
        return _meet(team, "the start of a call", datetime.now(), signals)[0]


@contextmanager
def preparing(model: Decoder) -> Iterator[None]:
    """Check and encode a call's arguments in the block. One rank's error is raised on all."""
    if (team := team_of(unwrapped(model))).size == 1:
        yield
        return
    with team.turn, at_time(shared_time(model)), team.all_or_none("a call's arguments"):
        yield


@contextmanager
def in_step(model: Decoder, given: Callable[[], Mapping[str, object]]) -> Iterator[None]:
    """Run a block of passes, once every rank of a split model is known to be `given` the same."""
    if (lockstep := lockstep_of(unwrapped(model))) is None:
        yield
        return
    for name, value in given().items():
        lockstep.note(name, value)
    lockstep.check()
    with lockstep.team.turn, agreement.among(lockstep.team), lockstep.team.together():
        yield


def check_models(model: Decoder, team: Team) -> None:
    """Raise ValueError unless the ranks would run their shares alike.

    A pass skips work that no hook can see, so even a hook that only reads changes the collectives.
    """
    layers = [
        (type(m).__name__, m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    settings = str(model.dtype), model.kv_dtype, torch.is_autocast_enabled(model.device.type)
    if len(set(team.gather(checksum([layers, settings]), "the model"))) > 1:
        raise ValueError(
            "the ranks' shares of the model differ in their layers, hooks, dtypes or training "
            "modes; make each change on every rank"
        )


class Lockstep:
    """The steps of one call to a split model."""

    def __init__(self, model: Decoder) -> None:
        self.team = team_of(model)
        self._unchecked: Decoder | None = model
        self._news: list[dict[str, Any]] = []  # what this rank was given since the last meeting
        self._steps = 0
        self._history = 0  # a checksum of all the earlier news, which tells calls apart

    def note(self, name: str, value: object) -> None:
        """Have the next meeting check that every rank has this value."""
        self._news.append({name: _plain(value)})

    def note_request(self, request: Request | ScoreRequest) -> None:
        self._news.append(_described(request))

    def check(self) -> None:
        """Compare what has been noted now, since no step will follow."""
        if self._news:
            self.step(lambda: None)

    def step(self, work: Callable[[], T], goes_on: Callable[[], bool] = bool) -> T:
        """Meet the other ranks, and do some work with them.

        Ctrl-C waits for the work to end. If the call `goes_on`, the others then stop as well.
        """
        team, has_worked = self.team, False
        try:
            with team.turn, interrupt_deferred() as signals:
                self._compare(signals)
                with agreement.among(team), team.together():
                    result = work()
                has_worked = True
        except KeyboardInterrupt:
            if has_worked and goes_on():
                with suppress(RankError), team.turn:
                    _meet(team, self._place(), _INTERRUPTED, [_INTERRUPTED])
            raise
        return result

    def _place(self) -> str:
        return f"step {self._steps} of a call or stream ({self._history:08x})"

    def _compare(self, signals: Collection[int]) -> None:
        news, self._news = self._news, []
        own = checksum(news) if news else 0
        if _INTERRUPTED in (sums := _meet(self.team, self._place(), own, signals)):
            raise KeyboardInterrupt
        if len(set(sums)) > 1:
            raise ValueError(_difference(self.team, self.team.gather(news, "the arguments")))
        self._steps, self._history = self._steps + 1, zlib.crc32(own.to_bytes(4), self._history)
        if (model := self._unchecked) is not None:
            self._unchecked = None
            check_models(model, self.team)


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _meet(team: Team, place: str, value: T, signals: Collection[int]) -> list[T]:
    """Return every rank's value. `signals` are those that this rank holds back meanwhile."""
    while True:
        places, values = zip(*team.gather((place, value), _TOPIC), strict=True)
        if len(set(places)) == 1:
            return [*values]
        # One rank may have left a call on Ctrl-C while the others were already waiting for it.
        interrupted = team.gather(is_interrupted := bool(signals), _TOPIC)
        if is_interrupted:
            raise KeyboardInterrupt
        if not any(interrupted):
            at = next(at for at, other in enumerate(places) if other != places[0])
            raise RankError(
                f"the ranks are out of step: rank {team.members[0]} is at {places[0]}, and rank "
                f"{team.members[at]} at {places[at]}. Every rank must make the same calls from one "
                "thread, and read a stream as far as the others do"
            )


def _described(request: Request | ScoreRequest) -> dict[str, Any]:
    if isinstance(request, ScoreRequest):
        return {"the prompt": request.context, "a choice": request.continuation}
    options = {n: _plain(getattr(request.options, n)) for n in GIVEN if n not in _COMPARED_AS_IDS}
    error = request.error and f"a {type(request.error).__name__}"
    return {"the prompt": error or request.prompt, **options, "the token limit": request.budget}


def _plain(value: object) -> object:
    """Return a value without addresses, and in an order that the hash seed cannot change."""
    match value:
        case None | str() | int() | float() | list():
            return value
        case Cache():
            return f"{value.length()} tokens ({checksum(value.known_ids()):08x})"
        case tuple():
            return sorted(map(_plain, value), key=repr)
        case Mapping():
            with suppress(TypeError, ValueError, RecursionError):
                return json.dumps(dict(value), sort_keys=True, default=_plain)
    return "a function or model" if callable(value) else type(value).__name__


def _difference(team: Team, news: list[list[dict[str, Any]]]) -> str:
    at = next(at for at, other in enumerate(news) if ascii(other) != ascii(news[0]))
    name, values = "the number of prompts or choices", [len(news[0]), len(news[at])]
    for ours, theirs in zip(news[0], news[at], strict=False):
        if ours.keys() != theirs.keys():
            break
        if key := next((key for key in ours if ascii(ours[key]) != ascii(theirs[key])), None):
            name, values = key, [ours[key], theirs[key]]
            break
    first, other = _shown(*values), _shown(*reversed(values))
    return (
        f"every rank of a split model must be given the same arguments, but {name} differs: rank "
        f"{team.members[0]} has {first}, and rank {team.members[at]} has {other}"
    )


def _shown(value: object, other: object) -> str:
    if isinstance(value, list) and isinstance(other, list) and len(value) > 12:
        at = sum(1 for _ in takewhile(bool, map(operator.eq, value, other)))
        return f"{len(value)} items, with {value[at : at + 6]!r:.100} from index {at}"
    return f"{value!r:.200}"
