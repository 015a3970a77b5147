"""Text as token ids, in the one way that generation and training share."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_PIECE = 1 << 16  # characters encoded at a time, at most; a tokenizer needs 150 bytes for each
_MARGIN = 256  # characters on each side of a cut, which are taken to decide the tokens there
_TRIES = 16  # cuts of each kind
_WORD_END = re.compile(r"(?<=\S)\s")
_SURROGATE = re.compile("[\ud800-\udfff]")
SEAM = "\ufdd0\ufdef"  # noncharacters, which Unicode sets aside for a program's own use


def is_chat(tokenizer: Any, chat: bool | None, template_args: Mapping[str, Any]) -> bool:
    """Whether a string is a user's message, and not raw text."""
    template = tokenizer.chat_template or template_args.get("chat_template")
    return bool(template if chat is None else chat)


def encode_text(tokenizer: Any, text: str, *, start: bool = False) -> list[int]:
    """With `start`, the tokenizer adds what it puts around a whole text."""
    return list(itertools.chain.from_iterable(encode_pieces(tokenizer, [text], start=start)))


def encode_sequel(tokenizer: Any, text: str, *, after: str = "") -> list[int]:
    """Text that follows other tokens. Some tokenizers put a space before a text's first word.

    `after` is the text of those tokens, if it is known.
    """
    ids, first = [], after[-_MARGIN:].rpartition(SEAM)[2]
    for lead, piece, _ in _pieces(tokenizer, [text]):
        ids += _encoded_after(tokenizer, lead or first, piece)
    return ids


def clipped(tokenizer: Any, text: str, tokens: int) -> str:
    """The text or, if it is far longer, a start of it that has more than so many tokens."""
    count = length = 0
    if len(text) > max(_PIECE, tokens):
        for _, piece, last in _pieces(tokenizer, [text]):
            count, length = count + len(_encoded(tokenizer, piece)), length + len(piece)
            if count > tokens + _MARGIN and not last:
                return text[:length]
    return text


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


def encode_rendered(tokenizer: Any, rendered: str, *, after: str = "") -> list[int]:
    """A chat template's text, whose parts between seams are encoded apart."""
    first, *others = rendered.split(SEAM)
    ids = encode_sequel(tokenizer, first, after=after) if after else encode_text(tokenizer, first)
    return ids + [token for part in others for token in encode_sequel(tokenizer, part)]


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special}


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Of their common prefix. By halves, since slices compare far faster than a loop would."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
