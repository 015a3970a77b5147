"""Lets the ranks of a split model load an adapter together, and lets one of them save for all.

Saving is led by the first rank, which runs the same code as a lone process. Whenever that calls a
`collective` function, the other ranks are told to call it too.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import nn

from boostr.models import Decoder
from boostr.models.parallel import group_of
from boostr.runtime import ranks
from boostr.runtime.team import Team, portable

P = ParamSpec("P")
T = TypeVar("T")

# On a rank that is leading: the model, and the views of it that the other ranks have too.
_leading: dict[Team, list[Decoder]] = {}


def team_of(model: nn.Module) -> Team:
    return ranks.team(group.mesh if (group := group_of(model)) else None)


@contextmanager
def agreeing(model: Decoder) -> Iterator[None]:
    """Run a block that may call `unanimous`. If it raises on any rank, it raises on all."""
    try:
        yield
    except BaseException as error:
        if (team := team_of(model)).size > 1 and not vars(error).pop("_is_shared", False):
            team.gather(portable(error), "an adapter")
        raise
    unanimous(model, True)


def unanimous(model: Decoder, value: bool) -> bool:
    """Return whether something that each rank has found of its own share is true of all."""
    team = team_of(model)
    votes: list[object] = [*team.gather(value, "an adapter")]
    for rank, vote in zip(team.members, votes, strict=True):
        if isinstance(vote, BaseException):
            vote.add_note(f"This error was raised on rank {rank}.")
            vars(vote)["_is_shared"] = True
            raise vote
    return all(votes)


@contextmanager
def saving_to(model: Decoder, path: object) -> Iterator[bool]:
    """Yield whether this rank is to write the files. All the ranks wait for it, and get its error.

    Of several groups that each hold the model, the first writes for all that name the same path.
    """
    if (group := group_of(model)) is None:
        yield True
        return
    has_peers = "dp" in (group.mesh.mesh_dim_names or ())
    peers = ranks.team(group.mesh if has_peers else None, "dp")
    paths = peers.arrive(str(path), "save")
    with peers.all_or_none("save"):
        team_of(model).same_values({"the path to save to": str(path)}, "save")
        if paths.index(str(path)) < peers.rank:
            yield False
            return
        with led(model) as leads:
            yield leads


@contextmanager
def led(model: Decoder) -> Iterator[bool]:
    """Yield True on the first rank of the model's group, and False on the others once it is done.

    If the block raises on the first rank, this raises on all.
    """
    team = team_of(model)
    if team.size == 1 or team in _leading:
        yield True
    elif team.rank:
        _follow(team, [model])
        yield False
    else:
        _leading[team] = [model]
        try:
            yield True
        except BaseException as error:
            team.broadcast(portable(error), "save")
            raise
        finally:
            del _leading[team]
        team.broadcast(None, "save")


def require_leading(model: Decoder) -> None:
    if (team := team_of(model)).size > 1 and team not in _leading:
        raise ValueError(
            "this rank holds only a share of the model; call boostr.save or boostr.save_adapter "
            "on every rank"
        )


def collective(
    function: Callable[Concatenate[Decoder, P], T],
) -> Callable[Concatenate[Decoder, P], T]:
    """Mark a function that all of a model's ranks call, and that raises on all of them or none."""

    @functools.wraps(function)
    def call(model: Decoder, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (models := _leading.pop(team := team_of(model), None)) is None:
            return function(model, *args, **kwargs)
        try:
            team.broadcast((call, models.index(model), args, kwargs), "save")
            result = function(model, *args, **kwargs)
        finally:
            _leading[team] = models
        models.extend([result] if isinstance(result, Decoder) else [])
        return result

    return call


def _follow(team: Team, models: list[Decoder]) -> None:
    order: Any
    while (order := team.broadcast(None, "save")) is not None:
        if isinstance(order, BaseException):
            order.add_note(f"This error was raised on rank {team.members[0]}.")
            raise order
        function, model, args, kwargs = order
        with suppress(Exception):  # the leader has it too, and decides what follows
            if isinstance(result := function(models[model], *args, **kwargs), Decoder):
                models.append(result)
            del result
