"""What OpenAI's Chat Completions and Completions share: choices, usage and log-probabilities."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from boostr.generation import Completion, Delta
from boostr.generation.results import TopLogprobs
from boostr.generation.text import token_bytes
from boostr.keywords import Flag, Size
from boostr.server import options
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.translation import Translation
from boostr.server.wire import Json, event, new_id

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
Scored = tuple[bytes, float | None]  # a token and its log-probability


class Choices(Translation):
    """A response that is a list of choices, whole or in chunks."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def read(self, fields: Fields) -> None:
        self._head = {"id": new_id(self.ID_PREFIX), "created": self.created, "model": self.name}
        streaming = fields.part("stream_options")
        self._streams_usage = streaming.take("include_usage", Flag, False)
        streaming.ignore("include_obfuscation", "continuous_usage_stats")
        self.options |= {
            "n": fields.take("n", Size, 1),
            "stop": options.stop_strings(fields, "stop"),
            "json_schema": options.answer_format(fields.part("response_format")),
        }

    @abstractmethod
    def choice(self, done: Completion, index: int) -> Json: ...

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        """Yield the choice of each chunk that this delta needs."""

    def whole(self, answers: list[Completion]) -> Json:
        choices = [self.choice(done, index) for index, done in enumerate(answers)]
        body = {"object": self.OBJECT, "choices": choices, "usage": self._usage(answers)}
        return self._head | body

    def events(self, delta: Delta) -> Iterator[str]:
        for choice in self.chunk_choices(delta):
            yield event(self._head | {"object": self.CHUNK_OBJECT, "choices": [choice]})

    def last_events(self, answers: list[Completion]) -> Iterator[str]:
        if self._streams_usage:
            body = {"object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage(answers)}
            yield event(self._head | body)
        yield "data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> str:
        return event(error.for_openai())

    def scored(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[TopLogprobs | None] | None,
    ) -> Iterator[tuple[Scored, list[Scored]]]:
        """Yield each token, and the likeliest tokens at its position."""
        likeliest = [top or {} for top in tops or [None] * len(tokens)]
        ids = [*{*tokens}.union(*likeliest)]
        spelled = dict(zip(ids, token_bytes(self.model.tokenizer, ids), strict=True))

        def pair(token: int, logprob: float | None) -> Scored:
            return spelled[token], None if logprob is None else max(logprob, _LOWEST_LOGPROB)

        for token, logprob, top in zip(tokens, logprobs, likeliest, strict=True):
            yield pair(token, logprob), [pair(*item) for item in top.items()]

    def _usage(self, answers: list[Completion]) -> Json:
        firsts = answers[:: self.options["n"]]  # a prompt counts once, however many answers it has
        read = sum(len(done.prompt_tokens) for done in firsts)
        written = sum(len(done.tokens) for done in answers)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


def token_name(spelling: bytes) -> str:
    """Return a token's text, or OpenAI's notation for one that holds part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
