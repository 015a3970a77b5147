"""One answer: while it grows, and when it is done."""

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


@dataclass
class Completion:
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


class Draft:
    """An answer in progress. Text is decoded as it grows only if something needs it."""

    def __init__(
        self,
        model: Decoder,
        prompt: list[int],
        options: Options,
        *,
        row: int = 0,
        streams: bool = False,
        cached: int = 0,
    ) -> None:
        """`cached` counts the prompt's tokens that are in a cache already."""
        self.prompt, self.unread = prompt, prompt[cached:]
        self.tokens: list[int] = []
        self.budget = _budget(model, len(prompt if options.cache is None else self.unread), options)
        self.finish_reason = None if self.budget else "length"
        self.error: Exception | None = None
        self.guide = Guide(options.json_schema, prompt) if options.json_schema else None
        self.pieces: list[str] = []
        self._distinct = set(prompt)
        self.seen = array("q", self._distinct)  # the same ids, in a form that torch takes whole
        self._logprobs: list[float] | None = [] if options.logprobs else None
        self._ends = options.end_tokens
        self._load_tokenizer = model.metadata.load_tokenizer or functools.partial(
            getattr, model, "tokenizer"
        )
        self._stops = StopFilter(options.stop, options.stop_specials)
        self._detokenizer = (
            Detokenizer(model.tokenizer, prompt) if streams or options.stop or self.guide else None
        )
        seed = None if options.seed is None else options.seed + row
        if seed is None:  # from torch's generator, so that torch.manual_seed governs it
            seed = int(torch.randint(2**62, (), device="cpu")) if options.temperature else 0
        self.random = random.Random(seed % 2**64)

    def add(self, token: int, logprob: float) -> None:
        if ends := token in self._ends:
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
                piece = self.guide.of_value(piece)
            if piece := self._stops.add(piece, last=last):
                self.pieces.append(piece)
            if self._stops.stopped:
                self.finish_reason = "stop"
        guide, whole = self.guide, self.finish_reason == "stop"
        if guide and whole and (error := guide.error or guide.schema.breach("".join(self.pieces))):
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


def _decoded(load_tokenizer: Callable[[], Any], prompt: list[int], tokens: list[int]) -> str:
    detokenizer = Detokenizer(load_tokenizer(), prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


def _budget(model: Decoder, prompt: int, options: Options) -> int:
    """How many tokens may follow the prompt."""
    budget, limits = options.max_new_tokens, {"the model's context": model.config.context_length}
    cached = ""
    if options.cache is not None:
        if len(options.cache._lengths) != 1:
            raise ValueError(
                f"one prompt needs a cache of one row, not {len(options.cache._lengths)}"
            )
        limits["the cache's max_length"] = options.cache.max_length
        prompt += options.cache._lengths[0]
        cached = f", {options.cache._lengths[0]} of them cached"
    for name, limit in limits.items():
        if limit is not None:
            if prompt + min(budget, 1) > limit:
                raise ValueError(
                    f"the prompt has {prompt} tokens{cached}, which leaves no room for an answer "
                    f"in {name} of {limit}; shorten it"
                )
            budget = min(budget, limit - prompt)
    return budget
