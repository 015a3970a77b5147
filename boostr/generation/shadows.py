"""What the other ranks of a split model know of a request that the engine's leader has taken.

Only the leader samples, and it tells the others each token and when an answer ends. So they need
no tokenizer, grammar, tools or logits processor, but only what decides the shapes of the passes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from boostr.generation.options import Options
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.results import TopLogprobs
from boostr.models import Decoder


class Outline(NamedTuple):
    """A request, in a form that can be sent."""

    prompt: list[int]
    header: int
    adapter: str | None
    budget: int
    finish_reason: str | None
    n: int
    prompt_logprobs: bool
    top_logprobs: int
    speculate: bool | None
    has_draft_model: bool


class Shadow(Request):
    def __init__(self, model: Decoder, outline: Outline) -> None:
        options = Options(
            max_new_tokens=0,
            temperature=0,
            n=outline.n,
            prompt_logprobs=outline.prompt_logprobs,
            top_logprobs=outline.top_logprobs,
            speculate=outline.speculate,
            reply_format=ReplyFormat(lambda: model.tokenizer, {}, raw=True),
        )
        super().__init__(model, outline.prompt, options, header=outline.header)
        self.adapter, self.budget = outline.adapter, outline.budget
        self.finish_reason, self.has_remote_drafter = outline.finish_reason, outline.has_draft_model

    def add(self, token: int, logprob: float, top: TopLogprobs | None = None) -> None:
        self.tokens.append(token)


def outlines(requests: Sequence[Request | ScoreRequest]) -> list[Outline | ScoreRequest]:
    return [_outline(request) if isinstance(request, Request) else request for request in requests]


def shadows(model: Decoder, sent: Sequence[Outline | ScoreRequest]) -> list[Request | ScoreRequest]:
    return [Shadow(model, one) if isinstance(one, Outline) else one for one in sent]


def _outline(request: Request) -> Outline:
    options = request.options
    return Outline(
        request.prompt,
        request.header,
        request.adapter,
        request.budget,
        request.finish_reason,
        options.n,
        options.prompt_logprobs,
        options.top_logprobs,
        None if options.speculate is None else options.speculate is not False,
        isinstance(options.speculate, Decoder),
    )
