"""Text and conversations as token ids, in the one way that generation and training share."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

Message = Mapping[str, Any]

_PIECE = 1 << 16  # characters encoded at a time, at most; a tokenizer needs 150 bytes for each
_MARGIN = 256  # characters on each side of a cut, which are taken to decide the tokens there
_TRIES = 16  # cuts of each kind
_WORD_END = re.compile(r"(?<=\S)\s")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEAM = "\ufdd0\ufdef"  # noncharacters, which Unicode sets aside for a program's own use
_SEAM_IN_JSON = _SEAM.encode("unicode_escape").decode()
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def is_chat(tokenizer: Any, chat: bool | None) -> bool:
    """Whether a string is a user's message, and not raw text."""
    return bool(tokenizer.chat_template if chat is None else chat)


def encode_text(tokenizer: Any, text: str, *, start: bool = False) -> list[int]:
    """With `start`, the tokenizer adds what it puts around a whole text."""
    return list(itertools.chain.from_iterable(encode_pieces(tokenizer, [text], start=start)))


def encode_sequel(tokenizer: Any, text: str) -> list[int]:
    """Text that follows other tokens. Some tokenizers put a space before a text's first word."""
    pieces = _pieces(tokenizer, [text])
    return [token for lead, piece, _ in pieces for token in _encoded_after(tokenizer, lead, piece)]


def encode_pieces(
    tokenizer: Any, parts: Iterable[str], *, start: bool = False
) -> Iterator[list[int]]:
    """The ids of the parts when joined, some thousands at a time, so that Ctrl-C is heard."""
    closing: list[int] = []
    for number, (lead, piece, last) in enumerate(_pieces(tokenizer, parts)):
        if number:
            yield _encoded_after(tokenizer, lead, piece) + closing * last
            continue
        ids = _encoded(tokenizer, piece, start)
        if start and not last:
            closing = _closing(tokenizer)
        doubled = start and ids[:2] == [tokenizer.bos_token_id] * 2  # the text had its own
        yield ids[doubled : len(ids) - len(closing)]


def _encoded(tokenizer: Any, text: str, start: bool = False) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=start, verbose=False)
    return ids


def _encoded_after(tokenizer: Any, lead: str, text: str) -> list[int]:
    # Failing the true lead: a newline can merge with white space, and a digit does not.
    for one in filter(None, (lead, "\n", "0")):
        before, both = _encoded(tokenizer, one), _encoded(tokenizer, one + text)
        if both[: len(before)] == before:
            return both[len(before) :]
    return _encoded(tokenizer, text)


def _closing(tokenizer: Any) -> list[int]:
    """What the tokenizer puts after a whole text."""
    last, whole = _encoded(tokenizer, "a")[-1:], _encoded(tokenizer, "a", True)
    return whole[len(whole) - whole[::-1].index(*last) :] if last else []


def _pieces(tokenizer: Any, parts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Cut between tokens: the text just before each piece, the piece, and if it is the last."""
    lead, held, count = "", "", 0
    for part in parts:
        for at in range(0, len(part), _PIECE):
            if found := _SURROGATE.search(part, at, at + _PIECE):
                place = count + found.start()
                raise ValueError(f"the text is not valid Unicode, at character {place}")
            held += part[at : at + _PIECE]
            while len(held) > _PIECE + 2 * _MARGIN:
                cut = _cut(tokenizer, held)
                yield lead, held[:cut], False
                lead, held = (lead + held[:cut])[-_MARGIN:], held[cut:]
        count += len(part)
    yield lead, held, True


def _cut(tokenizer: Any, text: str) -> int:
    """A place that no token spans: a word's end if there is one."""
    words = (found.start() for found in _WORD_END.finditer(text, _PIECE // 2, _PIECE))
    for at in *itertools.islice(words, _TRIES), *range(_PIECE, _PIECE + _TRIES):
        lead = text[max(at - _MARGIN, 0) : at]
        before = _encoded(tokenizer, lead)
        if _encoded(tokenizer, lead + text[at : at + _MARGIN])[: len(before)] == before:
            return at
    return _PIECE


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
