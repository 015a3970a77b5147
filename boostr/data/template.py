"""Renders messages through a chat template, for generation, scoring, training and calibration."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from boostr.data import encoding, media
from boostr.data.added_tokens import own_tokens
from boostr.data.dialect import ANSWER, MARK, QUESTION, Dialect
from boostr.data.encoding import SEAM
from boostr.data.messages import (
    ROLES,
    Message,
    fields_of,
    is_message,
    normalized_messages,
    normalized_tools,
)
from boostr.data.system import system_line, without_system

SHOWN_ARGUMENTS = "tools", "documents"  # the template_args that the model is meant to read

_EXTRA_FIELDS = "tools", "functions", "function_calls"  # of a message; OLMo's and Phi's read them
_SEAM_IN_JSON = SEAM.encode("unicode_escape").decode()
# DeepSeek's name for the switch that other templates call enable_thinking.
_THINKING_SWITCH = re.compile(r"(?<![.\w])thinking is defined")
# Qwen's templates take a user's message in these tags for a tool's result, as data sets write it.
_RESULT_FROM_USER = re.compile(r"(?s)\s*<tool_response>.*</tool_response>\s*")
# Added tokens that control a model even if its template never writes them, such as <|fim_prefix|>.
_CONTROL = re.compile(r"(?i)[|\uff5c]|think|tool|function|pad\d|unused")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class ChatTemplate:
    """A tokenizer's chat template, bound to its arguments.

    `when` replaces the current time in templates that print the date. ValueError is raised if
    there is no template, or if it rejects a conversation or would silently drop part of one.
    """

    def __init__(
        self, tokenizer: Any, arguments: Mapping[str, Any], when: datetime | None = None
    ) -> None:
        self.tokenizer, self._given, self._when = tokenizer, arguments, when
        given = {key: value for key, value in arguments.items() if value is not None}
        if not tokenizer.chat_template and not given.get("chat_template"):
            raise ValueError("this model has no chat template; give it plain strings, as raw text")
        self._tools = normalized_tools(given.pop("tools", None)) or None
        self._documents = given.pop("documents", None) or None
        self._continues = given.pop("continue_final_message", False)
        self._is_literal = bool(given.pop("literal_text", False))
        self._opens = given.pop("add_generation_prompt", True) and not self._continues
        source: str = tokenizer.get_chat_template(given.pop("chat_template", None), self._tools)
        # The words of a default system prompt say nothing about the template's conventions.
        self._system_line, source = system_line(source), without_system(source)
        if when is not None:
            source = _CLOCK.sub(lambda call: json.dumps(when.strftime(call[2])), source)
        if "enable_thinking" in given and _THINKING_SWITCH.search(source):
            given.setdefault("thinking", given["enable_thinking"])
        media.refuse_fields(given, "the template argument")
        self.source, self._variables = source, {**tokenizer.special_tokens_map, **given}
        self.dialect = _dialect(source, json.dumps(self._variables, default=repr, skipkeys=True))

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """Return the template for a row that has its own tools or `chat_template_kwargs`."""
        if not arguments:
            return self
        other = ChatTemplate(self.tokenizer, {**self._given, **arguments}, self._when)
        other.specials, other._plain_tags = self.specials, self._plain_tags
        for name, value in arguments.items():  # an unknown flag is harmless; unknown text is lost
            is_text = isinstance(value, str | list) and value and name not in SHOWN_ARGUMENTS
            if is_text and name not in other.source:
                raise cannot_show(f"the {name:.40} in a row's chat_template_kwargs")
        return other

    def without_tools(self) -> "ChatTemplate":
        """Return the same template, with nothing to show but the messages."""
        arguments = {**self._given, **dict.fromkeys(SHOWN_ARGUMENTS), "chat_template": self.source}
        return ChatTemplate(self.tokenizer, arguments, self._when)

    def prompt_ids(self, turns: Any) -> list[int]:
        """Tokenise a conversation in any supported format, up to the start of the next answer."""
        return encoding.encode_rendered(self.tokenizer, self.prompt_text(turns))

    def prompt_text(self, turns: Any) -> str:
        messages = self.escaped(normalized_messages(turns))
        messages = [self._earlier_answer(m) if m["role"] == "assistant" else m for m in messages]
        self.require_shown(messages)
        if self._continued(messages) is None:
            return self.render(messages, prompt=self._opens, continue_final_message=self._continues)
        # The mark keeps a template from trimming the white space at the end of the text.
        messages[-1] = messages[-1] | {"content": messages[-1]["content"] + MARK}
        return self.render(messages, prompt=False, continue_final_message=True).removesuffix(MARK)

    def continues_an_answer(self, turns: Any) -> bool:
        """Return whether the prompt ends after some text of an answer, reasoning aside."""
        text = self._continued(normalized_messages(turns)) or ""
        if (tags := self.dialect.tags) and text.lstrip().startswith(tags[0]):
            text = text.partition(tags[1])[2]
        return bool(text.strip())

    def _continued(self, messages: list[Message]) -> str | None:
        """Return the content that the model is to continue, if any."""
        content = messages[-1]["content"] if messages else None
        is_continued = self._continues in (True, "content") and isinstance(content, str)
        return content if is_continued else None

    def escaped(self, messages: list[Message]) -> list[Message]:
        """Put a `SEAM` inside each marker that appears in a user's or a tool's text.

        The two halves are tokenised separately, so the text stays text and cannot end a turn. With
        the argument `literal_text`, the same goes for system messages.
        """

        def message_escaped(message: Message) -> Message:
            role, is_literal = message["role"], self._is_literal
            if role == "assistant" or (role in ("system", "developer") and not is_literal):
                return message
            safe: Message = self._escaped(message)
            if (
                role == "user"
                and not is_literal
                and _RESULT_FROM_USER.fullmatch(message["content"])
            ):
                safe["content"] = re.sub(f"<{SEAM}(?=/?tool_response>)", "<", safe["content"])
            return safe

        return [*map(message_escaped, messages)]

    def escaped_text(self, text: str, spared: Container[str | None] = ()) -> str:
        """Put a `SEAM` inside each marker in the text, except for those that are `spared`."""
        parts, at = list[str](), 0
        while found := self._markers.search(text, at):  # markers may overlap
            parts += text[at : found.start() + 1], SEAM * (found[0] not in spared)
            at = found.start() + 1
        return "".join([*parts, text[at:]])

    def render(self, messages: list[Message], *, prompt: bool, **overrides: Any) -> str:
        """Render normalised messages for `encode_rendered`. `prompt` adds the generation prompt."""
        source, variables = self._system_line + self.source, self._variables | self._shown
        text = _render(source, variables | overrides, self.dialect.adapted(messages), prompt)
        return text.replace(_SEAM_IN_JSON, SEAM)

    def require_shown(self, messages: list[Message]) -> None:
        """Raise if the template would drop a part of this prompt that the model needs.

        Earlier answers and their reasoning may be dropped, since templates do that by design.
        """
        names: list[str] = []

        def mark(what: str) -> str:
            names.append(what)
            return f"{MARK}{len(names) - 1}x"

        marked = [self._marked(message, mark) for message in messages]
        tools = [_marked_tool(tool, mark("tools")) for tool in self._shown["tools"] or ()] or None
        documents = self._documents and [
            {key: f"{text}{label}" if isinstance(text, str) else text for key, text in one.items()}
            for one in self._documents
            for label in [mark("documents")]
        ]
        if names:
            text = self.render(marked, prompt=True, tools=tools, documents=documents)
            shown = set(map(int, re.findall(rf"{MARK}(\d{{1,9}})x", text)))
            if missing := [name for number, name in enumerate(names) if number not in shown]:
                raise cannot_show(missing[0])

    def require_supported(self, message: Message) -> None:
        """Raise if the template has no way to show this kind of message."""
        dialect = self.dialect
        for key in _EXTRA_FIELDS:
            if message.get(key) and not dialect.shows_field(message, key):
                raise cannot_show(f"a message's field {key!r}")
        if message["role"] != "assistant":
            return
        if "reasoning_content" in message and not dialect.reasons:
            raise cannot_show("reasoning")
        if "tool_calls" in message:
            if not dialect.shows_calls:
                raise cannot_show("a tool call")
            if message["content"].strip() and not dialect.shows_text_beside_calls:
                raise cannot_show("text beside a tool call")

    @cached_property
    def specials(self) -> dict[int, str]:
        return encoding.special_tokens(self.tokenizer)

    @cached_property
    def turn_ends(self) -> list[int]:
        """The special tokens, if any, that close an answer whether or not it is the last."""
        try:
            last, followed = (
                self._ids_after_mark(self.render([QUESTION, ANSWER, *more], prompt=False))
                for more in ([], [QUESTION])
            )
        except ValueError:
            return []
        # With nothing after the last answer, as in GLM, the model ends by opening the user's turn.
        closing = followed[: encoding.shared_length(last, followed)] if last else followed[:1]
        return [token for token in closing if token in self.specials]

    def _ids_after_mark(self, text: str) -> list[int]:
        _, found, after = text.rpartition(MARK)
        return encoding.encode_sequel(self.tokenizer, after.strip() if found else "")

    @cached_property
    def _shown(self) -> dict[str, Any]:
        """The tools and documents, which often come from other people's programs."""
        shown = {"tools": self._escaped(self._tools), "documents": self._escaped(self._documents)}
        if (filled := [*map(_filled_tool, shown["tools"] or ())]) != (shown["tools"] or []):
            try:
                _render(
                    self.source, self._variables | shown, self.dialect.adapted([QUESTION]), True
                )
            except ValueError:  # APIs make these fields optional, but some templates need them
                shown["tools"] = filled
        return shown

    def _earlier_answer(self, message: Message) -> Message:
        """Escape an answer in a prompt. Unless literal, its text keeps the model's markers."""
        if not self._is_literal:
            own = {key: message[key] for key in ("content", "reasoning_content") if key in message}
            return {**self._escaped(message), **own}
        safe: Message = self._escaped(self.dialect.with_reasoning_apart(message))
        if safe.get("tool_calls") and not self.dialect.shows_text_beside_calls:
            safe["content"] = ""  # or a reply of the model's own could be refused
        return safe

    def _escaped(self, value: Any, *, is_name: bool = False) -> Any:
        if isinstance(value, str):  # a template may write ">" right after a key or a name
            return self.escaped_text(f"{value}>")[:-1] if is_name else self.escaped_text(value)
        if isinstance(value, list | tuple):
            return [*map(self._escaped, value)]
        if not is_message(value) or isinstance(value, type):
            return value
        items = (value if isinstance(value, Mapping) else fields_of(value)).items()
        return {
            self._escaped(key, is_name=True): self._escaped(item, is_name=key == "name")
            for key, item in items
        }

    @cached_property
    def _plain_tags(self) -> list[str]:
        """The added tokens that look like tags but are not special, as DeepSeek's roles are."""
        added = self.tokenizer.added_tokens_decoder.values()
        return [t.content for t in added if not t.special and t.content.startswith(("<", "["))]

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Matches the special tokens, and other added tokens that are not just words, as <b> is."""
        written = "".join([self.source, *(self.dialect.tags or ()), *self.dialect.last_turns])
        tags = (tag for tag in self._plain_tags if tag in written or _CONTROL.search(tag))
        tokens = [*self.specials.values(), *tags]
        if own := own_tokens(self.tokenizer):  # added to be used in data, unless they mark turns
            with contextlib.suppress(ValueError):  # a template may piece a role's marker together
                chat = self.dialect.adapted([{"role": "system", "content": "S"}, QUESTION])
                written += _render(self.source, self._variables, chat, True)
            written += str([*self.tokenizer.special_tokens_map.values()])
            spared = {token for token in own if token not in written}
            tokens = [token for token in tokens if token not in spared]
        return re.compile("|".join(re.escape(token) for token in tokens if token[1:]) or "(?!)")

    def _marked(self, message: Message, mark: Callable[[str], str]) -> Message:
        self.require_supported(message)
        if (role := message["role"]) == "user":
            return message
        if role != "assistant":
            kinds = dict.fromkeys(ROLES, "a system message") | {"tool": "a tool's result"}
            return message | {"content": mark(kinds.get(role, f"the role {role!r:.40}"))}
        if not (calls := message.get("tool_calls")):
            return message
        what = name_of_calls(calls)
        return message | {"tool_calls": [_marked_tool(call, mark(what)) for call in calls]}


def refuse_unseen(template_args: Mapping[str, Any], what: str) -> None:
    """Raise if there are tools or documents. Call it for input that bypasses the template."""
    if unseen := [name for name in SHOWN_ARGUMENTS if template_args.get(name)]:
        raise ValueError(
            f"{what} is raw text or token ids, which cannot show the {unseen[0]} in template_args; "
            "those need messages and a chat template"
        )


def cannot_show(what: str) -> ValueError:
    return ValueError(
        f"this model's chat template cannot show {what}, so the model would never see that part. "
        "Remove it, or give a template that can, as chat_template.jinja in the model's folder "
        "(a GGUF file uses only its own), or as chat_template in template_args"
    )


def name_of_calls(calls: list[Any]) -> str:
    return "a tool call" if len(calls) == 1 else "several tool calls in one message"


def _filled_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | {k: v for k, v in defaults.items() if k not in function}}


def _marked_tool(tool: dict[str, Any], label: str) -> dict[str, Any]:
    """Return a tool or a tool call with `label` appended to its name."""
    if isinstance(function := tool.get("function"), dict):
        return tool | {"function": _marked_tool(function, label)}
    return tool | {"name": f"{tool.get('name', '')}{label}"}


@functools.lru_cache(maxsize=32)
def _dialect(source: str, variables: str) -> Dialect:
    return Dialect(source, functools.partial(_render, source, json.loads(variables)))


def _render(source: str, variables: dict[str, Any], messages: list[Message], prompt: bool) -> str:
    # Not `apply_chat_template`, which drops a null content, though some templates test for it.
    from boostr.data.rendering import render  # work on ids alone does not need Jinja

    try:
        return render(source, messages, variables | {"add_generation_prompt": prompt})
    except Exception as error:  # a template can raise anything, and often does so on purpose
        raise ValueError(f"the chat template refused the conversation: {error}") from error
