"""What the engine works on: a request to generate or to score."""

import contextlib
import functools
import random
from array import array
from collections import Counter
from dataclasses import dataclass, field

import torch

from boostr.errors import CheckpointError
from boostr.generation.bias import Bias
from boostr.generation.guide import Guide
from boostr.generation.labels import LabelGuide
from boostr.generation.options import Options
from boostr.generation.reasoning_budget import ReasoningBudget
from boostr.generation.reply import Reply, read
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.results import Completion as Completion
from boostr.generation.results import Delta, TopLogprobs
from boostr.models import Decoder

_INITIAL_ANSWER = 4096  # tokens that a cache first has room for; it grows if an answer needs more


@dataclass(eq=False)
class ScoreRequest:
    """Asks for the log-probability of a continuation after a context. Neither may be empty."""

    context: list[int]
    continuation: list[int]
    logprob: float = 0.0
    greedy: bool = True  # whether each token of the continuation is the most likely one
    error: Exception | None = None  # only in an `Engine`; `score` raises it
    adapter: str | None = None
    tokens: list[int] = field(init=False)  # those that go through the model

    def __post_init__(self) -> None:
        self.tokens = self.context + self.continuation[:-1]


class Request:
    """A prompt and its answer so far. Text is decoded as it grows only if something needs it."""

    has_remote_drafter = False  # whether another rank drafts for it, with a model of its own

    def __init__(
        self,
        model: Decoder,
        prompt: list[int],
        options: Options,
        *,
        index: int = 0,
        streams: bool = False,
        cached: int = 0,
        before: int = 0,
        header: int = 0,
    ) -> None:
        """`index` is its place in a batch, and `cached` counts prompt tokens already in a cache.

        `before` counts the tokens in a caller's cache that come before the prompt. `header` counts
        the prompt's last tokens that the next turn may rewrite; that cache is marked before them.
        """
        assert options.reply_format is not None
        self.prompt, self.uncached, self.options = prompt, prompt[cached:], options
        self.header, self.index = header, index
        # The engine sets these, and they go into the `Completion`.
        self.cached_tokens = before + cached
        self.prompt_logprobs: list[float | None] | None = None
        self.prompt_top_logprobs: list[TopLogprobs | None] | None = None
        self.tokens: list[int] = []
        self._most = _most_tokens(model, before + len(prompt), before + cached, options)
        self.budget = min(options.max_new_tokens, self._most)
        self.finish_reason = None if self.budget or options.prompt_logprobs else "length"
        self.adapter: str | None = None  # the name of one of an engine's adapters
        self.error: Exception | None = None
        # How many tokens speculation ran and kept, by their source: "n-grams" or "model".
        self.drafted: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self._distinct = set(prompt)
        self.seen = array("q", self._distinct)  # the same ids, in a form that torch takes whole
        self._logprobs: list[float] | None = [] if options.logprobs else None
        self._top_logprobs: list[TopLogprobs] | None = [] if options.top_logprobs else None
        is_biased = options.logit_bias or options.presence_penalty or options.frequency_penalty
        self.bias = Bias(options) if is_biased else None
        self._given = 0, 0, 0, 0  # how many tokens, pieces, thoughts and calls `delta` has given
        self._gave_end = False
        self._form, grammar, tools = options.reply_format, options.grammar, options.toolset
        self.reply = self._reasoning = None
        self.guide: Guide | LabelGuide | None = None
        if options.label_trie:
            self.reply = Reply(self._form, prompt, options.stop)
            self.guide = LabelGuide(options.label_trie, model.num_embeddings)
        elif streams or options.stop or grammar or tools or options.reasoning_budget is not None:
            self.reply = Reply(self._form, prompt, options.stop, guided=bool(grammar), tools=tools)
            self.guide = Guide(grammar, self.reply, prompt) if grammar else None
            if options.reasoning_budget is not None:
                may_call = tools is not None and tools.mode != "none"
                self._reasoning = ReasoningBudget(options.reasoning_budget, self.reply, may_call)
        seed = None if options.seed is None else options.seed + index
        if seed is None:  # from torch's generator, so that torch.manual_seed governs it
            seed = int(torch.randint(2**62, (), device="cpu")) if options.temperature else 0
        self.random = random.Random(seed % 2**64)

    @property
    def capacity(self) -> int:
        """How many tokens its row of a cache should have room for."""
        return len(self.prompt) + max(initial_capacity(self.budget), len(self.tokens))

    @property
    def forced_token(self) -> int | None:
        """The next token, if it is not the model's to choose."""
        return next(iter(self._reasoning.forced), None) if self._reasoning else None

    def add(self, token: int, logprob: float, top: TopLogprobs | None = None) -> None:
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
            if self._top_logprobs is not None:
                self._top_logprobs.append(top or {})
            if self.bias is not None:
                self.bias.count(token)
        if (reply := self.reply) is not None:
            text = reply.add(token, ends=ends)
            if self._reasoning is not None:
                self._reasoning.advance()
            if (self.guide is not None and self.guide.add(token, text)) or reply.stopped:
                self.finish_reason = "stop"
        if self.finish_reason is None and len(self.tokens) == self.budget and not self._extend():
            self.finish_reason = "length"
        if self.finish_reason is None or (reply := self.reply) is None:
            return
        if reply.finish(cut=self.finish_reason == "length").stopped:
            self.finish_reason = "stop"
        guide = self.guide if isinstance(self.guide, Guide) else None
        whole = self.finish_reason == "stop"
        if guide and whole and (error := guide.error or guide.grammar.error(reply)):
            self.fail(error)
        elif whole and reply.calls:
            self.finish_reason = "tool_calls"

    def _extend(self) -> bool:
        """Add the tokens spent on reasoning to the budget, if allowed. Return whether it grew."""
        if self.reply is None and self.budget < self._most:
            with contextlib.suppress(CheckpointError):  # ids must work without a tokenizer
                self.reply = Reply(self._form, self.prompt)
                for token in self.tokens:
                    self.reply.add(token)
        if self.reply is not None:
            self.budget = min(self.options.max_new_tokens + self.reply.reasoning_length, self._most)
        return self.budget > len(self.tokens)

    def fail(self, error: Exception) -> None:
        # A traceback would keep the caches in its frames alive.
        self.finish_reason, self.error = "error", error.with_traceback(None)

    def delta(self) -> Delta:
        """Return what is new since the last call. The request must have been made with `streams`.

        Call it from the thread that adds the tokens.
        """
        reply = self.reply
        assert reply is not None
        start, pieces, thoughts, calls = self._given
        self._given = len(self.tokens), len(reply.pieces), len(reply.thoughts), len(reply.calls)
        end = None if self._gave_end else self.finish_reason
        self._gave_end = self.finish_reason is not None
        return Delta(
            "".join(reply.pieces[pieces:]),
            "".join(reply.thoughts[thoughts:]),
            reply.calls[calls:],
            self.tokens[start:],
            None if self._logprobs is None else self._logprobs[start:],
            None if self._top_logprobs is None else self._top_logprobs[start:],
            end,
            self.index,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        reply, cut = self.reply, self.finish_reason != "stop"
        read_later = self._form, [*self.prompt], [*self.tokens]
        return Completion(
            self.prompt,
            self.tokens,
            self.finish_reason,
            self._logprobs,
            reply.text if reply else functools.partial(_parts, *read_later, cut),
            None if self.error is None else str(self.error),
            reply.reasoning if reply else None,
            top_logprobs=self._top_logprobs,
            stop_string=reply.stop_string if reply else None,
            cached_tokens=self.cached_tokens,
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            _calls=tuple(reply.calls) if reply else (),
        )


def _parts(
    form: ReplyFormat, prompt: list[int], tokens: list[int], cut: bool
) -> tuple[str, str | None]:
    reply = read(form, prompt, tokens, cut=cut)
    return reply.text, reply.reasoning


def initial_capacity(max_new_tokens: int) -> int:
    return min(max_new_tokens, _INITIAL_ANSWER)


def _most_tokens(model: Decoder, prompt: int, held: int, options: Options) -> int:
    """Return how many tokens may follow a prompt of this length, or raise ValueError if none."""
    budget = options.max_new_tokens + options.max_reasoning_tokens
    limits, cached = {"the model's context": model.config.context_length}, ""
    if options.cache is not None:
        if options.cache.batch_size != 1:
            raise ValueError(f"one prompt needs a cache of one row, not {options.cache.batch_size}")
        limits["the cache's max_length"] = options.cache.max_length
        cached = f", {held} of them cached"
    for name, limit in limits.items():
        if limit is not None:
            if prompt + min(budget, 1) > limit:
                raise ValueError(
                    f"the prompt has {prompt} tokens{cached}, which leaves no room for an answer "
                    f"in {name} of {limit}; shorten it"
                )
            budget = min(budget, limit - prompt)
    return budget
