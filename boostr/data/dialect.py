"""Finds out how a chat template wants reasoning, tool calls and their results to be written.

Templates declare nothing, and most silently skip what they do not understand. So each feature is
probed by rendering a small conversation and looking for a marker in the output.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from boostr.data import reasoning
from boostr.data.encoding import SEAM
from boostr.data.messages import Message, as_json

MARK = "zq7mark"  # letters and digits, which no filter in a template changes
QUESTION: Message = {"role": "user", "content": "Q"}
ANSWER: Message = {"role": "assistant", "content": MARK}

_THOUGHT = "zq7thought"
_AS_PART = "content"  # Mistral's templates read reasoning from a part of the content
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning", _AS_PART
_TAG = r"\s*(<[^<>]+>|\[[^\[\]]+\])\s*"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_HERMES_TAG = "<tool_response>"  # which data sets write around a result, as some templates do
_IN_HERMES_TAGS = re.compile(f"(?s)<(?:{SEAM})?tool_response>(.*)<(?:{SEAM})?/tool_response>")


def example_call(name: str = "f", call_id: str | None = "abcdefghi", **fields: Any) -> Message:
    """Return an assistant's message with one tool call."""
    call = {"type": "function", "function": {"name": name, "arguments": {"key": MARK}}}
    calls = [call | ({"id": call_id} if call_id else {})]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def example_result(content: Any = "R") -> Message:
    return {"role": "tool", "content": content, "name": "f", "tool_call_id": "abcdefghi"}


class Dialect:
    """One template's conventions. `render(messages, add_generation_prompt)` runs the template."""

    def __init__(self, source: str, render: Callable[[list[Message], bool], str]) -> None:
        self._source, self._render = source, render

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Convert normalised messages to the form that this template reads."""
        adapted, unanswered = [], dict[str, str]()
        for number, message in enumerate(messages):
            message = dict(message)
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
            elif message["role"] == "assistant":
                message = self.with_reasoning_placed(message)
                if "tool_calls" in message:
                    texts = message.get("reasoning_content", ""), message["content"]
                    if all(texts) and self._shows_text_as_reasoning:
                        message |= {"content": "", "reasoning_content": "\n\n".join(texts)}
                    if message["content"] and self._puts_text_after_results:
                        calls = message.pop("tool_calls")
                        adapted += self.adapted([message])
                        message = {"role": "assistant", "content": "", "tool_calls": calls}
                    self._format_calls(message, *self._call_form)
                    unanswered = self._shorten_ids(message, number)
                message = _with_reasoning_in(self._reasoning_field, message)
                is_empty = message["content"] == "" and "tool_calls" not in message
                if is_empty and self._refuses_empty_answers:
                    message["content"] = SEAM  # which is text to the template, but has no tokens
            elif message["role"] == "tool":
                self._format_result(message, unanswered)
            if self._needs_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            adapted.append(message)
        return adapted

    def shows_later(self, role: str) -> bool:
        """Return whether a system or developer message may come after the first turn."""
        later = {"role": role, "content": f"{MARK}later"}
        return later["content"] in self._probe(self.adapted([QUESTION, ANSWER, later, QUESTION]))

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The field in which the template reads reasoning, on an answer or on a tool call."""
        shown = (
            (f, self._thinking(f, m)) for f in _REASONING_FIELDS for m in (ANSWER, self._call())
        )
        return next((field for field, text in shown if text), None)

    def _thinking(self, field: str | None, message: Message) -> str:
        """Render the message with reasoning in this field. Return "" unless that is shown."""
        thinking = _with_reasoning_in(field, message | {"reasoning_content": _THOUGHT})
        text = self._probe([QUESTION, thinking])
        return (
            text if re.search(f"{_THOUGHT}(?![\"'])", text) else ""
        )  # quoted, it is a dumped list

    @cached_property
    def shows_reasoning(self) -> list[bool]:
        """Whether the template writes out the reasoning of a last answer, and of a last call."""
        return [bool(self._thinking(self._reasoning_field, m)) for m in (ANSWER, self._call())]

    @cached_property
    def tags(self) -> reasoning.Tags | None:
        """The tags around the model's reasoning, if the template has any."""
        prompt = self._probe([QUESTION], prompt=True)
        if known := reasoning.opened_tags(prompt) or reasoning.tags_in(self._source):
            return known
        written = self._thinking(self._reasoning_field, ANSWER).removeprefix(prompt)
        found = re.match(f"{_TAG}{_THOUGHT}{_TAG}{MARK}", written)
        return (found[1], found[2]) if found else None

    @property
    def reasons(self) -> bool:
        return bool(self._reasoning_field or self.tags)

    @cached_property
    def answer_start(self) -> tuple[str, str]:
        """The text that a prompt ends with, and the white space between that and an answer."""
        asked = QUESTION | {"content": _THOUGHT}
        prompt, whole = self._probe([asked], prompt=True), self._probe([asked, ANSWER])
        gap = whole.removeprefix(prompt).partition(MARK)[0]
        return prompt.rpartition(_THOUGHT)[2], gap if gap.isspace() else ""

    @cached_property
    def last_turns(self) -> tuple[str, str]:
        """The template's text for a chat without a tool call, and for one that ends with a call.

        A marker that is only in the second belongs to a call. The first has both a prompt and an
        answered question, so that it holds every marker that an ordinary turn can have.
        """
        plain = self._probe([QUESTION], prompt=True) + self._probe([QUESTION, ANSWER])
        return plain, self._probe([QUESTION, self._call()])

    @cached_property
    def _refuses_empty_answers(self) -> bool:
        """Mistral's templates do, although a model may well end its turn at once."""
        chats = ([QUESTION, answer, QUESTION] for answer in (ANSWER, ANSWER | {"content": ""}))
        plain, empty = (self._probe(chat, prompt=True) for chat in chats)
        return bool(plain) and not empty

    @cached_property
    def shows_calls(self) -> bool:
        return MARK in self._probe([QUESTION, self._call()])

    @cached_property
    def _puts_text_after_results(self) -> bool:
        """Gemma 4's templates do that with a call's text, so it is sent as a message of its own."""
        shown = self._probe([QUESTION, self._call(content=_THOUGHT), example_result(MARK * 2)])
        return shown.find(_THOUGHT) > shown.find(MARK * 2) >= 0

    @cached_property
    def _shows_text_as_reasoning(self) -> bool:
        """Harmony's template does so beside a call, and refuses a message that has both."""
        as_text = self._probe([QUESTION, self._call(content=_THOUGHT)])
        return bool(as_text) and as_text == self._thinking(self._reasoning_field, self._call())

    @cached_property
    def shows_text_beside_calls(self) -> bool:
        if self._puts_text_after_results:  # the template must join the two messages into one turn
            both = self._probe([QUESTION, ANSWER | {"content": _THOUGHT}, self._call()])
            return both.replace(_THOUGHT, "") == self.last_turns[1]
        shown = self._probe([QUESTION, self._call(content=f"{MARK}c")])
        return f"{MARK}c" in shown and shown.count(MARK) > 1

    def shows_field(self, message: Message, key: str) -> bool:
        """Return whether this field of a message changes the template's output."""
        before = [QUESTION] * (message["role"] == "assistant")
        after = [QUESTION] * (message["role"] in ("system", "developer"))
        without = {name: value for name, value in message.items() if name != key}
        shown = {self._probe(self.adapted([*before, m, *after])) for m in (message, without)}
        return len(shown) > 1

    def with_reasoning_placed(self, message: Message) -> Message:
        """Return an assistant's message with its reasoning in a field, or else in its content."""
        if self._reasoning_field or self.tags != reasoning.THINK:
            message = self.with_reasoning_apart(message)
        message = dict(message)
        if self.tags and not self._reasoning_field and message.get("reasoning_content"):
            block = reasoning.closed(message.pop("reasoning_content"), self.tags[1])
            message["content"] = f"{self.tags[0]}\n{block}{message['content']}"
        return message

    def with_reasoning_apart(self, message: Message) -> Message:
        """Move a block of reasoning from the start of the content to `reasoning_content`."""
        content = message["content"]
        if message.get("reasoning_content") or not self.reasons:
            return message
        for tags in reasoning.THINK, self.tags or reasoning.THINK:
            if self.starts_with_block(content, tags):
                block, content = reasoning.split_inline(content, tags)
                thought = block.rstrip().removesuffix(tags[1]).rstrip()
                return (
                    message
                    | {"content": content}
                    | ({"reasoning_content": thought} if thought else {})
                )
        return message

    def starts_with_block(self, content: str, tags: reasoning.Tags) -> bool:
        """Return whether an answer starts with reasoning in these tags, or at most quotes them.

        The opening tag may be missing if the prompt writes it, or if the template's tags are
        <think> and </think>, since such templates cut an answer at </think> wherever it is.
        """
        is_opened = tags in (reasoning.THINK, reasoning.opened_tags(self.answer_start[0]))
        starts = content.lstrip().startswith(tags[0]) or (is_opened and tags == self.tags)
        return starts and tags[1] in content

    @staticmethod
    def _format_calls(message: Message, as_text: bool, empty: str | None) -> Message:
        def formatted(function: dict[str, Any]) -> dict[str, Any]:
            return function | {"arguments": as_json(function["arguments"])} if as_text else function

        calls = [call | {"function": formatted(call["function"])} for call in message["tool_calls"]]
        message.update(content=message["content"] or empty, tool_calls=calls)
        return message

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether a call's arguments must be JSON text, and the value that means no content."""
        for form in (False, ""), (True, ""), (False, None), (True, None):
            shown = self._probe([QUESTION, self._format_calls(example_call(), *form)])
            if _is_serialised(shown) and f'\\"{MARK}' not in shown:
                return form
        return False, ""

    def _call(self, **fields: Any) -> Message:
        return self._format_calls(example_call(**fields), *self._call_form)

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's templates raise unless each id is nine letters or digits."""
        ids = "abcdefghi", "call_0123456789", None
        short, *others = (MARK in self._probe([QUESTION, self._call(call_id=i)]) for i in ids)
        return short and not all(others)

    @cached_property
    def _names_results_by_id(self) -> bool:
        """Without ids, Gemma 4's templates give every result the name of the last call."""
        names = f"{MARK}a", f"{MARK}b"
        calls = [self._call(name=name, call_id=None)["tool_calls"][0] for name in names]
        results = [{"role": "tool", "content": "R", "name": name} for name in names]
        shown = self._probe([QUESTION, self._call() | {"tool_calls": calls}, *results])
        return 0 < shown.count(names[0]) < shown.count(names[1])

    @property
    def _sets_ids(self) -> bool:
        return self._needs_short_ids or self._names_results_by_id

    def _shorten_ids(self, message: Message, number: int) -> dict[str, str]:
        """Shorten the calls' ids. Return those invented for calls with none, with their names."""
        made = {}
        for place, call in enumerate(message["tool_calls"] if self._sets_ids else ()):
            if "id" not in call:
                made[_short_id((number, place))] = call["function"]["name"]
            call["id"] = _short_id(call.get("id", (number, place)))
        return made

    def _format_result(self, message: Message, unanswered: dict[str, str]) -> None:
        if not isinstance(content := message["content"], str):
            takes = self._serialises_results[isinstance(content, list)]
            message["content"] = content if takes else as_json(content)
        elif _HERMES_TAG in self._source and (found := _IN_HERMES_TAGS.fullmatch(content.strip())):
            message["content"] = found[1].strip()
        if self._sets_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        elif unanswered:
            made = min(unanswered, key=lambda made: unanswered[made] != message.get("name"))
            message["tool_call_id"] = made
            del unanswered[made]

    @cached_property
    def _serialises_results(self) -> list[bool]:
        """Whether the template serialises a tool result that is a dict, and one that is a list."""
        results = (example_result(content) for content in ({"key": MARK * 2}, [MARK * 2]))
        shown = (self._probe([QUESTION, self._call(), result], prompt=True) for result in results)
        return [_is_serialised(text, MARK * 2) for text in shown]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of multimodal models read only a list of parts."""
        contents = MARK, [{"type": "text", "text": MARK}]
        shown = (self._probe([QUESTION | {"content": c}], prompt=True) for c in contents)
        return MARK not in next(shown) and MARK in next(shown)

    def _probe(self, messages: list[Message], *, prompt: bool = False) -> str:
        try:
            return self._render(messages, prompt)
        except ValueError:
            return ""


def _with_reasoning_in(field: str | None, message: Message) -> Message:
    """Return the message with its `reasoning_content` moved to this field."""
    if field is None or "reasoning_content" not in message:
        return message
    message = dict(message)
    value = thought = message.pop("reasoning_content")
    if field == _AS_PART:
        value = [{"type": "thinking", "thinking": thought}]
        value += [{"type": "text", "text": message["content"]}] * bool(message["content"])
    return message | {field: value}


def _is_serialised(text: str, mark: str = MARK) -> bool:
    """Return whether the marker is shown, and not inside the Python repr of a dict or a list."""
    return mark in text and f"{{'key': '{mark}'}}" not in text and f"['{mark}']" not in text


def _short_id(given: object) -> str:
    if _SHORT_ID.fullmatch(text := str(given)):
        return text
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
