"""Sampling for reinforcement learning: a batch with repeated prompts, after every training step."""

from collections.abc import Sequence

import torch

from boostr.generation import prefill
from boostr.generation.next_tokens import add_tokens
from boostr.generation.options import Options
from boostr.generation.request import Request
from boostr.generation.results import TopLogprobs
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.models import Decoder
from boostr.runtime import agreement

_LENGTH_STEP = 64  # tokens; a cache's capacity is a multiple of at least this


def rollouts(model: Decoder, prompts: Sequence[list[int]], options: Options) -> list[list[int]]:
    """Return an answer to each prompt, with its end token if it reached one.

    Only recorded steps outlast the call. They read the weights in place, so they follow training.
    """
    requests = [_Rollout(model, prompt, options, index=n) for n, prompt in enumerate(prompts)]
    scheduler = Scheduler(_GroupRunner(model, len(requests)))
    for request in requests:
        scheduler.add(request)
    trusted = False
    while scheduler.busy:
        for finished in scheduler.step(trusted=trusted):
            if finished.error is not None:
                raise finished.error
        trusted = True
    scheduler.close()
    return [request.tokens + request.end for request in requests]


class _Rollout(Request):
    end: list[int] = []  # noqa: RUF012  (replaced, never changed)

    def add(self, token: int, logprob: float, top: TopLogprobs | None = None) -> None:
        super().add(token, logprob, top)
        if self.finish_reason == "stop":
            self.end = [token]


class _GroupRunner(Runner):
    """Prefills equal prompts once, and keeps to so few shapes that they are soon all recorded."""

    @torch.no_grad()
    def prefill(self, waiting: Sequence[Request]) -> Sequence[Request]:
        model = self._model
        equals: dict[tuple[int, ...], list[Request]] = {}
        for request in waiting:
            equals.setdefault(tuple(request.prompt), []).append(request)
        prompts = [first.prompt for first, *_ in equals.values()]
        most = prefill.max_group_rows(model, max(map(len, prompts)))
        askers = {
            self._prefixes.branch(prompt, prompts[count:]): equals[tuple(prompt)]
            for count, prompt in enumerate(prompts[:most], 1)
        }
        groups = prefill.grouped(model, [*askers])
        for group, cache in [(group, prefill.new_cache(model, group)) for group in groups]:
            logits = prefill.last_logits(model, group, cache)
            rows = {request: row for row, branch in enumerate(group) for request in askers[branch]}
            add_tokens([*rows], logits[[*rows.values()]])
            self._prefilled |= {request: (cache, row) for request, row in rows.items()}
        return [request for requests in askers.values() for request in requests]

    def _reshape(self, rows: int, length: int) -> None:
        step = max(_power_of_two(length) // 4, _LENGTH_STEP)
        try:
            super()._reshape(min(_power_of_two(rows), self.max_rows), length + -length % step)
        except MemoryError as error:
            agreement.confirm(error)
            super()._reshape(rows, length)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
