"""The conversation in a caller's cache, kept as messages so that it can be rendered again.

A template may rewrite earlier turns when a new one comes, as most do to drop their reasoning.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from boostr.data.dialect import example_call
from boostr.data.end_tokens import all_ends
from boostr.data.messages import Message
from boostr.data.template import ChatTemplate
from boostr.generation.options import Options
from boostr.generation.reply import read
from boostr.generation.tools.syntax import written
from boostr.generation.tools.toolset import Toolset

_HARMONY_CALL = re.compile(r"(?s)(?:\A|\n\n)to=functions\.(\S+) (.*)")
_NAME = "zq7name"
_FOR_ONE_TURN = "continue_final_message", "add_generation_prompt"  # of the template's arguments


@dataclass(frozen=True)
class Transcript:
    """A conversation up to its latest prompt. The cache holds that prompt, and then the reply."""

    messages: list[Message]
    prompt: list[int]
    template_args: Mapping[str, Any]
    stop: Sequence[str]
    lead: list[int] = field(default_factory=list)  # the cached ids before the first message
    lead_is_chat: bool = False
    # The calls of tools in `template_args` are not parsed. Each is a placeholder in `messages`, and
    # this maps the text that the template writes for it to the text that the model wrote.
    calls: Mapping[str, str] = field(default_factory=dict)
    toolset: Toolset | None = None

    @classmethod
    def of(cls, messages: list[Message], prompt: list[int], options: Options) -> "Transcript":
        arguments = {k: v for k, v in options.template_args.items() if v is not None}
        return cls(messages, [*prompt], arguments, options.stop, toolset=options.toolset)

    @property
    def lasting_args(self) -> dict[str, Any]:
        """The template's arguments that hold for later turns too."""
        return {k: v for k, v in self.template_args.items() if k not in _FOR_ONE_TURN}

    @property
    def opens_answer(self) -> bool:
        """Whether the prompt ends inside the assistant's turn."""
        given = self.template_args
        return bool(given.get("add_generation_prompt", True) or given.get("continue_final_message"))

    def starts_like(self, messages: Sequence[Message]) -> bool:
        """Return whether these messages are the same conversation, up to its first answer."""

        def opening(turns: Sequence[Message]) -> list[Any]:
            return [
                m["content"] for m in itertools.takewhile(lambda m: m["role"] != "assistant", turns)
            ]

        return not self.lead and bool(messages) and opening(messages) == opening(self.messages)

    def rendered(self, template: ChatTemplate, before: Sequence[Message] = ()) -> str:
        text = template.prompt_text([*before, *self.messages])
        for placeholder, call in self.calls.items():
            text = text.replace(placeholder, call)
        return text

    def extended(
        self, tokenizer: Any, reply: Sequence[int], messages: list[Message], options: Options
    ) -> "Transcript":
        """Return the transcript with the model's reply and then these messages."""
        arguments = {k: v for k, v in options.template_args.items() if v is not None}
        form, calls, earlier = options.reply_format, dict(self.calls), self.messages
        assert form is not None
        parsed = read(form, self.prompt, reply, self.stop, tools=self.toolset)
        text, thought = parsed.text, parsed.reasoning
        text, thought = form.as_written(text, reply), thought and form.as_written(thought, reply)
        answer: Message = {"role": "assistant", "content": text, "reasoning_content": thought}
        if self.template_args.get("continue_final_message"):
            *earlier, begun = earlier
            answer["content"] = begun["content"] + text
            answer["reasoning_content"] = begun.get("reasoning_content", "") + (thought or "")
        if parsed.calls:
            answer["tool_calls"] = [call.as_dict() for call in parsed.calls]
        elif messages[0]["role"] == "tool" and form.is_harmony:
            answer = _harmony_call(answer)
        elif messages[0]["role"] == "tool":
            template = ChatTemplate(tokenizer, arguments)
            if names := _names_called(template, text):
                call = example_call(names[0])
                call["tool_calls"][0]["function"]["arguments"] = {"key": f"{_NAME}{len(earlier)}x"}
                calls[_call_text(template, call)], answer = text.strip(), answer | call
                named = [{"name": name} | m for name, m in zip(names, messages, strict=False)]
                messages = [*named, *messages[len(named) :]]
        turns = [*earlier, *[answer] * self.opens_answer, *messages]
        transcript = replace(self, messages=turns, template_args=arguments, calls=calls)
        return replace(transcript, stop=options.stop, toolset=options.toolset)


def _harmony_call(answer: Message) -> Message:
    """Parse the call in an answer. Harmony's template shows any text before it as reasoning."""
    if not (found := _HARMONY_CALL.search(text := answer["content"])):
        return answer
    thought = "\n\n".join(filter(None, (answer["reasoning_content"], text[: found.start()])))
    call = {"name": found[1], "arguments": found[2]}
    return answer | {"content": "", "reasoning_content": thought, "tool_calls": [call]}


def _names_called(template: ChatTemplate, text: str) -> list[str]:
    """Return the names of the functions that a reply calls, found by what precedes a name."""
    if not template.dialect.shows_calls:
        return []
    lead = _call_text(template, example_call(_NAME)).partition(_NAME)[0][-8:]
    return re.findall(rf"{re.escape(lead)}([\w.-]+)", text) if lead else []


def _call_text(template: ChatTemplate, call: Message) -> str:
    ends = all_ends({}, {}, template.tokenizer, {"chat_template": template.source})
    return written(template, call, ends).strip()
