"""What the engine works on: a request to generate or to score, and the finished `Completion`."""

import functools
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from boostr.generation.options import Options
from boostr.generation.schema import Guide
from boostr.generation.stopping import StopFilter
from boostr.generation.text import Detokenizer
from boostr.models import Decoder

_INITIAL_ANSWER = 4096  # tokens that a cache first has room for; it grows if an answer needs more


@dataclass
class Completion:
    """The answer to one prompt."""

    prompt_tokens: list[int]
    tokens: list[int]  # without the end token
    finish_reason: str  # "stop" or "length"; in a batch that keeps going, also "error"
    logprobs: list[float] | None  # of `tokens`, under the model's own distribution
    _text: str | Callable[[], str] = field(repr=False, compare=False)
    error: str | None = None
    reasoning: str | None = None  # with a schema: the block that came before the value in `text`

    @property
    def text(self) -> str:
        """What the tokens add to the decoded prompt, up to any stop string."""
        if not isinstance(self._text, str):
            self._text = self._text()
        return self._text


@dataclass(eq=False)
class ScoreRequest:
    """Asks for the log-probability of a continuation after a context. Neither may be empty."""

    context: list[int]
    continuation: list[int]
    logprob: float = 0.0
    greedy: bool = True  # whether each token of the continuation is the most likely one
    tokens: list[int] = field(init=False)  # those that go through the model

    def __post_init__(self) -> None:
        self.tokens = self.context + self.continuation[:-1]


class Request:
    """A prompt and its answer so far. Text is decoded as it grows only if something needs it."""

    def __init__(
        self,
        model: Decoder,
        prompt: list[int],
        options: Options,
        *,
        index: int = 0,
        streams: bool = False,
        cached: int = 0,
    ) -> None:
        """`index` is its place in a batch, and `cached` counts prompt tokens already in a cache."""
        self.prompt, self.uncached, self.options = prompt, prompt[cached:], options
        self.tokens: list[int] = []
        new = prompt if options.cache is None else self.uncached
        self.budget = _budget(model, len(new), options)
        self.finish_reason = None if self.budget else "length"
        self.error: Exception | None = None
        self.guide = Guide(options.json_schema, prompt) if options.json_schema else None
        self.pieces: list[str] = []
        self._distinct = set(prompt)
        self.seen = array("q", self._distinct)  # the same ids, in a form that torch takes whole
        self._logprobs: list[float] | None = [] if options.logprobs else None
        missing = functools.partial(getattr, model, "tokenizer")  # which raises CheckpointError
        self._load_tokenizer = model.metadata.load_tokenizer or missing
        self._stops = StopFilter(options.stop, options.stop_specials)
        self._detokenizer = (
            Detokenizer(model.tokenizer, prompt) if streams or options.stop or self.guide else None
        )
        seed = None if options.seed is None else options.seed + index
        if seed is None:  # from torch's generator, so that torch.manual_seed governs it
            seed = int(torch.randint(2**62, (), device="cpu")) if options.temperature else 0
        self.random = random.Random(seed % 2**64)

    @property
    def capacity(self) -> int:
        """How many tokens its row of a cache should have room for."""
        return len(self.prompt) + max(initial_capacity(self.budget), len(self.tokens))

    def add(self, token: int, logprob: float) -> None:
        """Take the next token, and finish if a stop rule or the budget says so."""
        if ends := token in self.options.end_tokens:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            if token not in self._distinct:
                self._distinct.add(token)
                self.seen.append(token)
            if self._logprobs is not None:
                self._logprobs.append(logprob)
            if len(self.tokens) == self.budget:
                self.finish_reason = "length"
        if self.guide is not None and self.guide.add(token):
            self.finish_reason = "stop"
        if self._detokenizer is not None:
            piece = "" if ends else self._detokenizer.add(token)
            piece += self._stops.stand_ins.get(token, "")
            if last := self.finish_reason is not None:
                piece += self._detokenizer.flush()
            if self.guide is not None:
                piece = self.guide.strip_reasoning(piece)
            if piece := self._stops.add(piece, last=last):
                self.pieces.append(piece)
            if self._stops.stopped:
                self.finish_reason = "stop"
        guide, whole = self.guide, self.finish_reason == "stop"
        if guide and whole and (error := guide.error or guide.schema.error("".join(self.pieces))):
            self.fail(error)

    def fail(self, error: Exception) -> None:
        # A traceback would keep the caches in its frames alive.
        self.finish_reason, self.error = "error", error.with_traceback(None)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        text: str | Callable[[], str] = "".join(self.pieces)
        if self._detokenizer is None:
            text = functools.partial(_decoded, self._load_tokenizer, [*self.prompt], [*self.tokens])
        error = None if self.error is None else str(self.error)
        reasoning = self.guide.reasoning if self.guide else None
        return Completion(
            self.prompt, self.tokens, self.finish_reason, self._logprobs, text, error, reasoning
        )


def initial_capacity(max_new_tokens: int) -> int:
    return min(max_new_tokens, _INITIAL_ANSWER)


def _decoded(load_tokenizer: Callable[[], Any], prompt: list[int], tokens: list[int]) -> str:
    detokenizer = Detokenizer(load_tokenizer(), prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


def _budget(model: Decoder, prompt: int, options: Options) -> int:
    """Return how many tokens may follow a prompt of this length, or raise ValueError if none."""
    budget, limits = options.max_new_tokens, {"the model's context": model.config.context_length}
    cached = ""
    if options.cache is not None:
        if options.cache.batch_size != 1:
            raise ValueError(f"one prompt needs a cache of one row, not {options.cache.batch_size}")
        limits["the cache's max_length"] = options.cache.max_length
        prompt += options.cache.length()
        cached = f", {options.cache.length()} of them cached"
    for name, limit in limits.items():
        if limit is not None:
            if prompt + min(budget, 1) > limit:
                raise ValueError(
                    f"the prompt has {prompt} tokens{cached}, which leaves no room for an answer "
                    f"in {name} of {limit}; shorten it"
                )
            budget = min(budget, limit - prompt)
    return budget
