"""What each API implements: its request as the engine's options, and the answer in its own form."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from boostr.generation import Completion, Delta, Handle
from boostr.generation.results import ToolCall
from boostr.keywords import Flag
from boostr.models import Decoder
from boostr.server import instructions, options
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.wire import Json


class Translation(ABC):
    """One request and its answer. A subclass's `read` takes the fields that are its API's own."""

    def __init__(self, fields: Fields, name: str, model: Decoder, parse_special: bool) -> None:
        """`parse_special` lets a raw prompt spell control tokens, unless its request says no."""
        self.name, self.model, self.created = name, model, int(time.time())
        self.parse_special = parse_special
        self.streams: bool = fields.take("stream", Flag, False)
        self.options = options.sampling(fields)
        self.prompts: list[Any] = []
        self.handles: list[Handle] = []  # one for each prompt, once they are submitted
        self.read(fields)
        fields.finish()
        if (arguments := self.options.get("template_args")) is not None:  # the prompts are chats
            self.prompts = [
                instructions.placed(messages, model.tokenizer, arguments)
                for messages in self.prompts
            ]

    @abstractmethod
    def read(self, fields: Fields) -> None:
        """Set `prompts`, and add to `options`."""

    @abstractmethod
    def whole(self, answers: list[Completion]) -> Json:
        """Return the response to a request that does not stream. Answers go prompt by prompt."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[str]:
        """Yield the events for a delta, whose `index` is its place among all the answers."""

    @abstractmethod
    def last_events(self, answers: list[Completion]) -> Iterator[str]:
        """Yield the events that end a stream."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Return the event that ends a stream that has failed."""


def as_delta(done: Completion, index: int = 0) -> Delta:
    """Return a whole answer as one delta, so that the code for streams can write it too."""
    calls = [
        ToolCall(at, call["id"], call["function"]["name"], call["function"]["arguments"])
        for at, call in enumerate(done.message["tool_calls"])
    ]
    scored = done.tokens, done.logprobs, done.top_logprobs
    return Delta(done.text, done.reasoning or "", calls, *scored, done.finish_reason, index)
