"""What generation returns: a whole `Completion`, or a stream of `Delta`s."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

TopLogprobs = dict[int, float]  # the likeliest token ids at one position, the likeliest first
_Parts = tuple[str, str | None]  # a reply's answer and its reasoning


@dataclass(frozen=True)
class ToolCall:
    """A whole, well-formed call. `index` counts the calls of one reply."""

    index: int
    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """Return the call as a message holds it: in OpenAI's form, but with parsed arguments."""
        function = {"name": self.name, "arguments": copy.deepcopy(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class Delta:
    """What one or more tokens add to a reply. Any part may be empty."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes once, when it is whole
    tokens: list[int] = field(default_factory=list)  # their text may be held back until later
    logprobs: list[float] | None = None  # of `tokens`
    top_logprobs: list[TopLogprobs] | None = None
    finish_reason: str | None = None  # in the last delta only
    index: int = 0  # which of the `n` answers it belongs to

    def __bool__(self) -> bool:
        parts = self.content, self.reasoning_content, self.tool_calls, self.tokens
        return any(parts) or self.finish_reason is not None


@dataclass
class Completion:
    """The answer to one prompt."""

    prompt_tokens: list[int]
    tokens: list[int]  # without the end token
    finish_reason: str  # "stop", "length" or "tool_calls"; in a batch that keeps going, "error"
    logprobs: list[float] | None  # of `tokens`, under the model's own distribution
    _text: str | Callable[[], _Parts] = field(repr=False, compare=False)  # or how to decode it
    error: str | None = None
    _reasoning: str | None = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    top_logprobs: list[TopLogprobs] | None = None  # one for each of `tokens`
    stop_string: str | None = None  # the one that ended the answer
    # How many of the prompt's tokens did not have to be read again.
    cached_tokens: int = field(default=0, compare=False)
    # One for each of `prompt_tokens`. The first is None, since nothing predicts that token.
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[TopLogprobs | None] | None = None
    _calls: tuple[ToolCall, ...] = field(default=(), repr=False, compare=False)

    @property
    def text(self) -> str:
        """The answer, without any reasoning or parsed tool calls, up to any stop string."""
        return self._decoded()[0]

    @property
    def reasoning(self) -> str | None:
        """What the model wrote before its answer, or None if it wrote no block of reasoning."""
        return self._decoded()[1]

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation. Every key is always there."""
        calls = [call.as_dict() for call in self._calls]
        parts = {"content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant"} | parts

    def _decoded(self) -> _Parts:
        if not isinstance(self._text, str):
            self._text, self._reasoning = self._text()
        return self._text, self._reasoning
