"""Lets one rank write tensors that are spread over a team, with only one whole at a time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from boostr.checkpoint.tensors import LazyTensor, Writable
from boostr.runtime.team import Team

_TOPIC = "saving the training state"


def write_gathered(
    team: Team, tensors: Mapping[str, Writable], write: Callable[[Mapping[str, Writable]], None]
) -> None:
    """Have the team's leader `write` the tensors. An error that it meets is raised on all ranks.

    Reading a lazy tensor is a collective. The leader names each as it comes to it, and the others
    then read it too.
    """
    lazy = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, LazyTensor)}

    def gathered(key: str) -> Iterable[Tensor]:
        with team.together():
            return [*lazy[key].parts()]

    def requested(key: str) -> Iterable[Tensor]:
        return gathered(team.broadcast(key, _TOPIC))

    with team.all_or_none(_TOPIC):
        if team.rank:
            while key := team.broadcast("", _TOPIC):
                gathered(key)
        else:
            own = {key: replace(t, parts=partial(requested, key)) for key, t in lazy.items()}
            try:
                write({**tensors, **own})
            finally:
                team.broadcast("", _TOPIC)
