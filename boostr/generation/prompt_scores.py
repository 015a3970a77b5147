"""The log-probability of each token of a prompt, computed while the prompt is read."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import torch

from boostr.data.encoding import shared_length
from boostr.generation.request import Request
from boostr.generation.results import TopLogprobs
from boostr.generation.sampler import likeliest
from boostr.models import Cache, Decoder, Output

_KEPT_PROMPTS, _MOST_VALUES = 32, 1 << 14  # the latter of one prompt


class Score(NamedTuple):
    logprob: float
    top: TopLogprobs


class PromptScores:
    """Collects a request's `scores`: one for each prompt token but the first."""

    def __init__(self, model: Decoder, request: Request, known: list[Score] | None = None) -> None:
        """With the `known` first scores, reading may start at any position up to their count."""
        self._model, self._request, self.scores = model, request, known or []

    def observe(self, cache: Cache, out: Output) -> None:
        """Take the output of a pass that has just advanced a cache of one row."""
        hidden, prompt = out.last_hidden_state[0], self._request.prompt
        start, size = cache.length() - len(hidden), self._model.head_chunk_size
        stop = min(cache.length(), len(prompt) - 1)
        for at in range(len(self.scores), stop, size):
            end = min(at + size, stop)
            logits = self._model.compute_logits(hidden[at - start : end - start])
            logprobs = logits.float().log_softmax(1)
            chosen = logprobs[range(end - at), prompt[at + 1 : end + 1]]
            if chosen.isnan().any():
                raise FloatingPointError("the prompt's logits are NaN; check the weights")
            count = min(self._request.options.top_logprobs, logprobs.shape[1])
            values, ids = (t.tolist() for t in torch.topk(logprobs, count))
            tops = [likeliest(*pair, count) for pair in zip(ids, values, strict=True)]
            self.scores += map(Score, chosen.tolist(), tops)

    def finish(self) -> None:
        """Give the request its results, and end it if it wants no answer."""
        request = self._request
        request.prompt_logprobs = [None, *(score.logprob for score in self.scores)]
        if request.options.top_logprobs:
            request.prompt_top_logprobs = [None, *(dict(score.top) for score in self.scores)]
        if not request.budget:
            request.finish_reason = "length"


class RecentScores:
    """The scores of the latest prompts. A cached prefix can be skipped only as far as these go."""

    def __init__(self) -> None:
        self._kept: deque[tuple[Hashable, list[int], list[Score]]] = deque(maxlen=_KEPT_PROMPTS)

    def add(self, key: Hashable, request: Request, scores: list[Score]) -> None:
        count = request.options.top_logprobs
        if len(scores) * (1 + count) <= _MOST_VALUES:
            self._kept.append(((key, count), [*request.prompt], scores))

    def known(self, key: Hashable, request: Request) -> list[Score]:
        """Return as many of the request's first scores as are known."""
        alike = (kept for kept in self._kept if kept[0] == (key, request.options.top_logprobs))
        shared = ((shared_length(ids, request.prompt), scores) for _, ids, scores in alike)
        found = (scores[: length - 1] for length, scores in shared if length)
        return max(found, key=len, default=[])
