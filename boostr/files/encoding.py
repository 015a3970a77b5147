"""Text and conversations as token ids, in the one way that generation and training share."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

Message = Mapping[str, Any]

_SEAM = "\ufdd0\ufdef"  # noncharacters, which Unicode sets aside for a program's own use
_SEAM_IN_JSON = _SEAM.encode("unicode_escape").decode()
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def is_chat(tokenizer: Any, chat: bool | None) -> bool:
    """Whether a string is a user's message, and not raw text."""
    return bool(tokenizer.chat_template if chat is None else chat)


def encode_text(tokenizer: Any, text: str, *, start: bool = False) -> list[int]:
    """With `start`, the tokenizer adds what it puts around a whole text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode, at character {error.start}") from None
    ids: list[int] = tokenizer.encode(text, add_special_tokens=start, verbose=False)
    doubled = start and ids[:2] == [tokenizer.bos_token_id] * 2  # the text had its own
    return ids[1:] if doubled else ids


def encode_sequel(tokenizer: Any, text: str) -> list[int]:
    """Text that follows other tokens. Some tokenizers put a space before a text's first word."""
    for lead in "\n", "0":  # a newline can merge with white space, and a digit does not
        before, both = encode_text(tokenizer, lead), encode_text(tokenizer, lead + text)
        if both[: len(before)] == before:
            return both[len(before) :]
    return encode_text(tokenizer, text)


def render(tokenizer: Any, messages: Sequence[Message], template_args: Mapping[str, Any]) -> str:
    """The conversation for `encode_rendered`; by default, up to the opening of the next answer."""
    arguments = {"add_generation_prompt": True, **template_args, "tokenize": False}
    if not tokenizer.chat_template and not arguments.get("chat_template"):
        raise ValueError("this model has no chat template; give it a plain string, as raw text")
    if arguments.get("continue_final_message"):
        arguments["add_generation_prompt"] = False
    for message in messages:
        if "role" not in message or not ("content" in message or "tool_calls" in message):
            raise ValueError(f"a message needs a 'role' and 'content', but one is {message!r:.80}")
    try:
        rendered: str = tokenizer.apply_chat_template(_defused(tokenizer, messages), **arguments)
    except Exception as error:  # a template can raise anything, and often does so on purpose
        raise ValueError(f"the chat template refused the conversation: {error}") from error
    return rendered.replace(_SEAM_IN_JSON, _SEAM)


def dated(tokenizer: Any, template_args: Mapping[str, Any], when: datetime) -> dict[str, Any]:
    """With a template that writes this date wherever it would ask the clock."""
    template = tokenizer.get_chat_template(*map(template_args.get, ("chat_template", "tools")))
    fixed = _CLOCK.sub(lambda call: json.dumps(when.strftime(call[2])), template)
    return {**template_args, "chat_template": fixed}


def encode_rendered(tokenizer: Any, rendered: str) -> list[int]:
    first, *others = rendered.split(_SEAM)
    later = [token for part in others for token in encode_sequel(tokenizer, part)]
    return encode_text(tokenizer, first) + later


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special}


def _defused(tokenizer: Any, messages: Sequence[Message]) -> list[Message]:
    """With a seam inside any special token that a user or a tool spelled out.

    The two sides of a seam are encoded apart, so such text stays text and cannot end a turn.
    """
    specials = [re.escape(token) for token in special_tokens(tokenizer).values() if token[1:]]
    pattern = re.compile("|".join(specials) or "(?!)")

    def defused(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: found[0][0] + _SEAM + found[0][1:], value)
        if isinstance(value, Mapping):
            return {key: defused(item) for key, item in value.items()}
        return [defused(item) for item in value] if isinstance(value, list) else value

    return [dict(m) if m["role"] in ("system", "assistant") else defused(m) for m in messages]
