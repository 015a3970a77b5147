"""What a chat template says about a model's replies: how reasoning and tool calls are marked."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from boostr.data import reasoning
from boostr.data.encoding import encode_sequel, special_tokens
from boostr.data.template import ChatTemplate
from boostr.generation.splitting import (
    CHANNEL,
    END,
    HARMONY,
    MESSAGE,
    START,
    HarmonySplitter,
    Splitter,
    TagSplitter,
)

_CALL_MARKER = re.compile(r"(?i)(tool|function).?call")  # some templates never write a call
_TAIL = 32  # tokens at the end of a prompt, enough to spell the header of an answer


class ReplyFormat:
    """Everything is worked out on first use, since work on token ids needs no tokenizer."""

    def __init__(
        self, load_tokenizer: Callable[[], Any], template_args: Mapping[str, Any], *, raw: bool
    ) -> None:
        """`raw` says that the prompts are not chats, so the template does not apply."""
        self._load_tokenizer, self._template_args, self._raw = load_tokenizer, template_args, raw

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_tokenizer()

    @cached_property
    def template(self) -> ChatTemplate | None:
        with contextlib.suppress(ValueError):  # there is no template
            return None if self._raw else ChatTemplate(self.tokenizer, self._template_args)
        return None

    @cached_property
    def is_harmony(self) -> bool:
        return self.template is not None and all(m in self.template.source for m in HARMONY)

    @property
    def tags(self) -> reasoning.Tags | None:
        return self.template.dialect.tags if self.template else None

    @cached_property
    def specials(self) -> dict[int, str]:
        return self.template.specials if self.template else special_tokens(self.tokenizer)

    @cached_property
    def call_tokens(self) -> dict[int, str]:
        """The special tokens that are part of a tool call, which is unreadable without them."""
        if self.template is None or self.is_harmony:
            return {}
        plain, call = self.template.dialect.last_turns
        return {
            token: text
            for token, text in self.specials.items()
            if (text in call or _CALL_MARKER.search(text)) and text not in plain
        }

    def markers(self, prompt: Sequence[int], *, guided: bool) -> Sequence[str]:
        """Return the markers of reasoning in a reply to this prompt.

        With a schema (`guided`), a block that the prompt opens counts even without a template.
        """
        if self.is_harmony:
            return HARMONY
        opened = reasoning.opened_tags(self.decode(prompt[-_TAIL:])) if guided else None
        return opened or self.tags or ()

    def splitter(
        self, prompt: Sequence[int], markers: Sequence[str], spell: Callable[[str], str]
    ) -> Splitter:
        """Return a splitter in the state in which the prompt leaves the reply."""
        if not markers:
            return Splitter()
        if self.is_harmony:
            begun = self._last_turn(prompt, lambda text: text == START)
            return HarmonySplitter(spell, spell(START + begun) if begun is not None else "")
        opening, closing = markers
        begun = self._last_turn(prompt, lambda text: text not in opening + closing)
        begun = self.decode(prompt[-_TAIL:]) if begun is None else begun
        header = self.template.dialect.answer_start[0] if self.template else ""
        if header.strip() and begun.endswith(header):  # roles in plain words, after a user's text
            begun = header
        before, found, thought = begun.rpartition(opening)
        # With continue_final_message, a prompt may end in the middle of a thought.
        is_open = not thought.strip() or (before[-1:] in "\n" and closing not in thought)
        tags, is_special = (spell(opening), spell(closing)), spell(opening) != opening
        return TagSplitter(tags, opened=bool(found) and is_open, opens_anywhere=is_special)

    def as_written(self, text: str, reply: Sequence[int]) -> str:
        """Prepare a part of a reply for the template, so that a marker which the model spelled
        in ordinary tokens does not become the marker's own token.
        """
        if self.template is None:
            return text
        shown = (t for t in set(reply) if t in self.call_tokens or t not in self.specials)
        return self.template.escaped_text(text, {self._added.get(token) for token in shown})

    def gap(self, prompt: Sequence[int]) -> str:
        """Return the white space that the template puts before an answer, which is not its own."""
        header, gap = self.template.dialect.answer_start if self.template else ("", "")
        if not (gap and header.strip()):
            return ""
        end = "".join(self.decode(prompt[-_TAIL:]).split())
        return gap if end.endswith("".join(header.split())) else ""

    def openings(self, prompt: Sequence[int]) -> list[list[int]]:
        """Return the ids with which a reply may start ahead of a schema's value."""
        if self.is_harmony:
            return [self._ids(f"{CHANNEL}{name}{MESSAGE}") for name in ("analysis", "final")]
        if not (self.template and self.tags):
            return []
        has_switch = "enable_thinking" in self.template.source
        is_off = has_switch and not self._template_args.get("enable_thinking")
        if is_off or reasoning.is_turned_off(self.decode(prompt[-_TAIL:])):
            return []
        ids = self._ids(self.tags[0])
        return [] if self.decode(ids[:1]) == "[" else [ids]  # that could also start an array

    def closing(self, markers: Sequence[str], may_call: bool) -> list[int]:
        """Return the ids that end a block of reasoning which the model has not finished."""
        if self.is_harmony:
            return self._ids(END) + self.after_reasoning(may_call)
        return self._ids("\n" + markers[1])

    def after_reasoning(self, may_call: bool) -> list[int]:
        """Return the ids that must come between the end of reasoning and an answer or a call."""
        header = f"{START}assistant" + f"{CHANNEL}final{MESSAGE}" * (not may_call)
        return self._ids(header) if self.is_harmony else []

    @cached_property
    def barred_in_reasoning(self) -> list[int]:
        """The ids that would leave reasoning other than by its closing marker."""
        others = set(HARMONY) - {END} if self.is_harmony else ()
        return [token for token, text in self.specials.items() if text in others]

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids, with their special tokens."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _ids(self, text: str) -> list[int]:
        return encode_sequel(self.tokenizer, text)

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {number: token.content for number, token in added if token.content.strip()}

    def _last_turn(self, prompt: Sequence[int], starts_turn: Callable[[str], bool]) -> str | None:
        """Return the text after the last added token that `starts_turn`, if there is one."""
        for at in reversed(range(len(prompt))):
            if prompt[at] in self._added and starts_turn(self._added[prompt[at]]):
                return self.decode(prompt[at + 1 :])
        return None
