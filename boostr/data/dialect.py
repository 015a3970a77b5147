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
        adapted, unanswered = [], list[str]()
        for number, message in enumerate(messages):
            message = dict(message)
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
            elif message["role"] == "assistant":
                message = self.with_reasoning_placed(message)
                if "tool_calls" in message:
                    self._format_calls(message, *self._call_form)
                    unanswered = self._shorten_ids(message, number)
            elif message["role"] == "tool":
                self._format_result(message, unanswered)
            if self._needs_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            adapted.append(message)
        return adapted

    @cached_property
    def has_reasoning_field(self) -> bool:
        """Whether the template reads `reasoning_content`, on an answer or on a tool call."""
        thought = {"reasoning_content": MARK * 2}
        answer, call = {"role": "assistant", "content": "A"} | thought, self._call(**thought)
        return any(MARK * 2 in self._probe([QUESTION, last]) for last in (answer, call))

    @cached_property
    def reasons_inline(self) -> bool:
        """Whether the template expects a <think> block inside an answer's content."""
        opens = reasoning.awaited_tag(self._probe([QUESTION], prompt=True))
        return not self.has_reasoning_field and bool(opens or reasoning.CLOSE in self._source)

    @property
    def reasons(self) -> bool:
        return self.has_reasoning_field or self.reasons_inline

    @cached_property
    def shows_calls(self) -> bool:
        return MARK in self._probe([QUESTION, self._call()])

    @cached_property
    def shows_text_beside_calls(self) -> bool:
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
        """Return an assistant's message with its reasoning moved to where the template reads it."""
        message = dict(message)
        content, thought = message["content"], message.get("reasoning_content")
        if thought and self.reasons_inline:
            block = f"{reasoning.OPEN}\n{thought.strip()}\n{reasoning.CLOSE}\n\n"
            message["content"] = block + content
            del message["reasoning_content"]
        elif not thought and reasoning.CLOSE in content and self.has_reasoning_field:
            is_opened = content.lstrip().startswith(reasoning.OPEN)
            if not is_opened and reasoning.CLOSE not in self._source:
                return message
            block, message["content"] = reasoning.split_inline(content)
            if thought := block.rstrip().removesuffix(reasoning.CLOSE).rstrip():
                message["reasoning_content"] = thought
        return message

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

    def _shorten_ids(self, message: Message, number: int) -> list[str]:
        """Shorten the calls' ids. Return those invented for calls with none, for their results."""
        made = []
        for place, call in enumerate(message["tool_calls"] if self._needs_short_ids else ()):
            made += [_short_id((number, place))] * ("id" not in call)
            call["id"] = _short_id(call["id"]) if "id" in call else made[-1]
        return made

    def _format_result(self, message: Message, unanswered: list[str]) -> None:
        if not isinstance(content := message["content"], str):
            takes = self._serialises_results[isinstance(content, list)]
            message["content"] = content if takes else as_json(content)
        elif _HERMES_TAG in self._source and (found := _IN_HERMES_TAGS.fullmatch(content.strip())):
            message["content"] = found[1].strip()
        if self._needs_short_ids and ("tool_call_id" in message or unanswered):
            message["tool_call_id"] = _short_id(message.get("tool_call_id") or unanswered.pop(0))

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


def _is_serialised(text: str, mark: str = MARK) -> bool:
    """Return whether the marker is shown, and not inside the Python repr of a dict or a list."""
    return mark in text and f"{{'key': '{mark}'}}" not in text and f"['{mark}']" not in text


def _short_id(given: object) -> str:
    if _SHORT_ID.fullmatch(text := str(given)):
        return text
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
