"""Gives requests their next tokens, which are the same on every rank of a split model."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from boostr.generation.request import Request
from boostr.generation.sampler import Choice, Sample, add_choice, sampling_key
from boostr.generation.shadows import Shadow
from boostr.runtime import agreement
from boostr.runtime.team import ALONE, Team, portable

# A request's choice, and then its number of tokens, its budget and its finish reason.
_Outcome = tuple[Choice | None, int, int, str | None]


def add_tokens(requests: Sequence[Request], logits: Tensor, *, apart: bool = False) -> None:
    """Sample from logits [requests, V]. With `apart`, an exception fails only those that cause it.

    For a split model that is always so.
    """
    if (team := agreement.team()).size > 1:
        with agreement.among(ALONE):  # an error here may be one rank's alone
            choices = {} if isinstance(requests[0], Shadow) else _choices(requests, logits)
            outcomes = [_outcome(r, choices.get(r)) for r in requests] if team.rank == 0 else []
        _share(team, requests, outcomes)
    elif apart:
        for request, choice in _choices(requests, logits).items():
            with failing(request):
                add_choice(request, choice)
    else:
        Sample(requests, logits).commit()


def _outcome(request: Request, choice: Choice | None) -> _Outcome:
    if choice is not None:
        with failing(request):
            add_choice(request, choice)
    return choice, len(request.tokens), request.budget, request.finish_reason


def _share(team: Team, requests: Sequence[Request], outcomes: list[_Outcome]) -> None:
    """Every rank takes the leader's tokens, so seeds and random processors need not agree.

    The others have sampled too, if they have the whole request, since a processor may keep state.
    """
    errors = {n: portable(r.error) for n, r in enumerate(requests) if r.error is not None}
    reports: list[Any] = team.gather((outcomes, errors), "the next tokens")
    for request, outcome in zip(requests, reports[0][0], strict=True) if team.rank else ():
        choice, count, budget, finish_reason = outcome
        with agreement.among(ALONE):
            _outcome(request, choice if request.error is None else None)
        del request.tokens[count:]  # a shadow does not know an end token
        request.budget, request.finish_reason = budget, finish_reason
    for _, theirs in reports:
        for number, error in theirs.items():
            requests[number].fail(requests[number].error or error)


def _choices(requests: Sequence[Request], logits: Tensor) -> dict[Request, Choice]:
    runs = [[*run] for _, run in itertools.groupby(requests, sampling_key)]
    samples = []
    for run, rows in zip(runs, logits.split([*map(len, runs)]), strict=True):
        with failing(*run):
            samples.append(Sample(run, rows))
    # Only now does anything wait for a GPU.
    return {request: choice for sample in samples for request, choice in sample.choices()}


@contextmanager
def failing(*requests: Request, unless: type[Exception] | None = None) -> Iterator[None]:
    """Make an exception the requests' error."""
    try:
        yield
    except Exception as error:
        if unless is not None and isinstance(error, unless):
            raise
        agreement.confirm(error)
        for request in requests:
            request.fail(error)
