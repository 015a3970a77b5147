"""Learns how a model writes tool calls, by rendering a few through its chat template."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from boostr.data.answer_text import answer_ids, answer_text
from boostr.data.dialect import QUESTION
from boostr.data.end_tokens import all_ends
from boostr.data.messages import Message
from boostr.data.template import ChatTemplate

ID = "zq7callid"  # stands for a call's id in the parts of a syntax; nine characters, for Mistral
TAG = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")

_NAME, _KEY, _LATER_KEY, _TEXT, _NUMBER = "zq7name", "zq7key", "zq7last", "zq7text", 7193
_HALF_A_TAG = re.compile(r"<[^<>]*\Z|\[[^\[\]]*\Z")

# How arguments are written: as one JSON object; as key="value"; as literals whose strings are
# between special tokens, as in Gemma 4; or as bare text between tags, as in Qwen3.5 and GLM.
Style = Literal["json", "python", "quoted", "bare"]


@dataclasses.dataclass(frozen=True)
class CallSyntax:
    """The fixed text around the parts of a model's calls. Two calls, the second with no arguments:

        opening NAME first_key KEY before VALUE after next_key KEY before VALUE after end
        separator NAME empty closing

    In the style "json", a call is `NAME first_key OBJECT end`.
    """

    style: Style
    opening: str
    first_key: str
    next_key: str
    end: str
    empty: str
    separator: str | None  # None if a message can hold only one call
    closing: str
    around_string: tuple[str, str]  # before and after a value
    around_other: tuple[str, str]
    gap: str  # the white space between an answer's text and its calls
    sorts_keys: bool
    # If the name is inside a JSON object too, that object's keys for the name and the arguments.
    object_keys: tuple[str, str] | None = None

    @property
    def forbidden(self) -> list[str]:
        """What a string cannot contain, in the styles that have no escapes."""
        key_tag = self.next_key[max(self.next_key.rfind("<"), 0) :].strip()
        return [key_tag] if self.style == "bare" else [self.around_string[1]]


def learn(template: ChatTemplate) -> CallSyntax:
    """Return the template's syntax, which may be nonsense. Raises ValueError if it has none."""
    ends = all_ends({}, {}, template.tokenizer, {"chat_template": template.source})

    def parts(*calls: Mapping[str, Any], content: str = "") -> list[str]:
        text = written(template, message_of([(_NAME, call) for call in calls], content), ends)
        return re.split(f"{_NAME}|{_KEY}|{_LATER_KEY}|{_TEXT}|{_NUMBER}", text)

    opening, first_key, before_string, after_string = parts({_KEY: _TEXT})
    _, _, before_other, end = parts({_KEY: _NUMBER})
    _, _, _, next_key, _, _ = parts({_KEY: _NUMBER, _LATER_KEY: _NUMBER})
    _, empty = parts({})
    separator, closing = None, ""
    try:
        _, between, last = parts({}, {})
    except ValueError:
        pass
    else:  # what follows both calls ends a call, and the rest joins or closes them
        shared = _HALF_A_TAG.sub("", os.path.commonprefix([between, last]))  # noqa: RUF071
        after_string, end = (t.removesuffix(empty[len(shared) :]) for t in (after_string, end))
        empty, separator, closing = shared, between[len(shared) :], last[len(shared) :]

    style: Style
    after_string, after_other = after_string.removesuffix(end), ""
    if found := re.search(r'\{\s*"\Z', first_key):
        style, first_key, end = "json", first_key[: found.start()], end.partition("}")[2]
    elif after_string:
        style = "python" if after_string in "\"'" else "quoted"
    elif found := re.match(rf"\s*(?:{TAG.pattern})", next_key):
        style, after_string, after_other = "bare", found[0], found[0]
        next_key, end = next_key.removeprefix(after_other), end.removeprefix(after_other)
    else:
        raise ValueError("its values have no end")
    try:
        _, gap, *_ = parts({}, content=_TEXT)
        gap = gap[: len(gap) - len(gap.lstrip())]
    except ValueError:
        gap = ""
    unsorted = written(template, message_of([(_NAME, {_LATER_KEY: 1, _KEY: 1})]), ends)
    return CallSyntax(
        style,
        opening,
        first_key,
        next_key,
        end,
        empty,
        separator,
        closing,
        (before_string, after_string),
        (before_other, after_other),
        gap,
        unsorted.find(_KEY) < unsorted.find(_LATER_KEY),
        _object_keys(f"{opening}{_NAME}{first_key}{{}}{end}") if style == "json" else None,
    )


def message_of(calls: list[tuple[str, Mapping[str, Any]]], content: str = "") -> Message:
    """Return an assistant's message that makes these calls, each a name and its arguments."""
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    listed = [{"id": ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def written(template: ChatTemplate, message: Message, ends: Collection[int]) -> str:
    """Return what a model writes for a message with calls, without reasoning or the end token."""
    prompt = template.render([QUESTION], prompt=True)
    text, _ = answer_text(template, [QUESTION], prompt, message)
    ids, ended = answer_ids(template, [QUESTION], prompt, message, ends)
    if ended and (end := template.tokenizer.decode(ids[-1:])) in text:
        text = text.rpartition(end)[0]
    tags = template.dialect.tags
    return text.rpartition(tags[1])[2].lstrip() if tags and tags[1] in text else text


def _object_keys(call: str) -> tuple[str, str] | None:
    try:
        value, _ = json.JSONDecoder().raw_decode(call, call.rindex("{", 0, call.index(_NAME)))
        keys, values = [*value], [*value.values()]
        return keys[values.index(_NAME)], keys[values.index({})]
    except ValueError:
        return None
