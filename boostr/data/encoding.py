"""Tokenises text, in the same way for generation and for training."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_PIECE = 1 << 16  # characters encoded at a time, at most; a tokenizer needs 150 bytes for each
_MARGIN = 256  # characters of context on each side of a cut, assumed to decide its tokens
_TRIES = 16  # cuts to try at word ends, and then as many anywhere
_WORD_END = re.compile(r"(?<=\S)\s")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Marks a place that no token may span. These are Unicode noncharacters, which real text lacks.
SEAM = "\ufdd0\ufdef"


def is_chat(tokenizer: Any, chat: bool | None, template_args: Mapping[str, Any]) -> bool:
    """Return whether a string prompt is a user's message, as opposed to raw text."""
    template = tokenizer.chat_template or template_args.get("chat_template")
    return bool(template if chat is None else chat)


def encode_text(tokenizer: Any, text: str, *, start: bool = False) -> list[int]:
    """Tokenise text. With `start`, the tokenizer adds its special tokens, such as BOS."""
    return list(itertools.chain.from_iterable(encode_pieces(tokenizer, [text], start=start)))


def encode_sequel(tokenizer: Any, text: str, *, after: str = "") -> list[int]:
    """Tokenise text that follows other tokens, without the leading space some tokenizers add.

    `after` is the text of the preceding tokens, if it is known.
    """
    ids, first = [], after[-_MARGIN:].rpartition(SEAM)[2]
    for lead, piece, _ in _pieces(tokenizer, [text]):
        ids += _encode_after(tokenizer, lead or first, piece)
    return ids


def clipped(tokenizer: Any, text: str, tokens: int) -> str:
    """Cut a very long text to a prefix that still has more than `tokens` tokens."""
    count = length = 0
    if len(text) > max(_PIECE, tokens):
        for _, piece, last in _pieces(tokenizer, [text]):
            count, length = count + len(_encode(tokenizer, piece)), length + len(piece)
            if count > tokens + _MARGIN and not last:
                return text[:length]
    return text


def encode_pieces(
    tokenizer: Any, parts: Iterable[str], *, start: bool = False
) -> Iterator[list[int]]:
    """Yield the ids of the joined parts in pieces, to bound memory and the wait for Ctrl-C."""
    suffix: list[int] = []
    for number, (lead, piece, last) in enumerate(_pieces(tokenizer, parts)):
        if number:
            yield _encode_after(tokenizer, lead, piece) + suffix * last
            continue
        ids = _encode(tokenizer, piece, start)
        if start and not last:
            suffix = _suffix_tokens(tokenizer)
        doubled = start and ids[:2] == [tokenizer.bos_token_id] * 2  # the text had its own BOS
        yield ids[doubled : len(ids) - len(suffix)]


def _encode(tokenizer: Any, text: str, start: bool = False) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=start, verbose=False)
    return ids


def _encode_after(tokenizer: Any, lead: str, text: str) -> list[int]:
    # If `lead` merges with the text, try stand-ins: a newline, or a digit before white space.
    for one in filter(None, (lead, "\n", "0")):
        before, both = _encode(tokenizer, one), _encode(tokenizer, one + text)
        if both[: len(before)] == before:
            return both[len(before) :]
    return _encode(tokenizer, text)


def _suffix_tokens(tokenizer: Any) -> list[int]:
    """Return the special tokens that the tokenizer appends to a text."""
    last, whole = _encode(tokenizer, "a")[-1:], _encode(tokenizer, "a", True)
    return whole[len(whole) - whole[::-1].index(*last) :] if last else []


def _pieces(tokenizer: Any, parts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Split text between tokens. Yield (the text just before, the piece, whether it is last)."""
    lead, held, count = "", "", 0
    for part in parts:
        for at in range(0, len(part), _PIECE):
            if found := _SURROGATE.search(part, at, at + _PIECE):
                place = count + found.start()
                raise ValueError(f"the text is not valid Unicode, at character {place}")
            held += part[at : at + _PIECE]
            while len(held) > _PIECE + 2 * _MARGIN:
                cut = _find_cut(tokenizer, held)
                yield lead, held[:cut], False
                lead, held = (lead + held[:cut])[-_MARGIN:], held[cut:]
        count += len(part)
    yield lead, held, True


def _find_cut(tokenizer: Any, text: str) -> int:
    """Return a position that no token spans, at the end of a word if possible."""
    words = (found.start() for found in _WORD_END.finditer(text, _PIECE // 2, _PIECE))
    for at in *itertools.islice(words, _TRIES), *range(_PIECE, _PIECE + _TRIES):
        lead = text[max(at - _MARGIN, 0) : at]
        before = _encode(tokenizer, lead)
        if _encode(tokenizer, lead + text[at : at + _MARGIN])[: len(before)] == before:
            return at
    return _PIECE


def encode_rendered(tokenizer: Any, rendered: str, *, after: str = "") -> list[int]:
    """Tokenise a chat template's output. The parts between each `SEAM` are tokenised separately."""
    first, *others = rendered.split(SEAM)
    ids = encode_sequel(tokenizer, first, after=after) if after else encode_text(tokenizer, first)
    return ids + [token for part in others for token in encode_sequel(tokenizer, part)]


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special}


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the common prefix's length, by bisection: slices compare far faster than a loop."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
