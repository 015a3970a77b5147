"""Turns generated tokens into text, one token at a time."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

_PARTIAL = "\ufffd"  # what a decoder writes for an incomplete or invalid character
_STRAY_BYTES = _PARTIAL * 65  # so many in a row will never become a character
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


def token_bytes(tokenizer: Any, ids: Sequence[int]) -> list[bytes]:
    """Return the bytes that each token adds in the middle of a text, even half a character.

    A special token gives its spelling, and an id that the tokenizer lacks gives nothing.
    """
    lead = tokenizer.encode("a", add_special_tokens=False)  # or a leading space might be stripped
    start, found = len(tokenizer.decode(lead)), dict[int, bytes]()
    for token in set(ids):
        text = tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)[start:]
        piece = tokenizer.convert_ids_to_tokens(token) if _PARTIAL in text else _PARTIAL
        if byte := _BYTE_TOKEN.fullmatch(piece):
            found[token] = bytes.fromhex(byte[1])
        else:
            is_byte_level = _BYTES.keys() >= set(piece)
            found[token] = bytes(_BYTES[c] for c in piece) if is_byte_level else text.encode()
    return [found[token] for token in ids]


class Detokenizer:
    """Returns the text that each token adds after `prompt`, without special tokens.

    `DecodeStream` does the work while the text is valid UTF-8. On stray bytes it raises or takes
    quadratic time, and it has no flush, so then the pending tokens are decoded directly.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)  # None in pure Python
        self._restart(list(prompt))

    def _restart(self, context: list[int]) -> None:
        from tokenizers.decoders import DecodeStream  # 3 MB, which work on ids alone does not need

        self._context, self._pending = context, list[int]()
        # After an incomplete character, a stream would return the context's text as well.
        can_stream = self._backend is not None and not self._decode(context).endswith(_PARTIAL)
        self._stream = DecodeStream(context, skip_special_tokens=True) if can_stream else None

    def add(self, token: int) -> str:
        """Return the new text, which is empty while a character is incomplete."""
        # Skip a token with no text. It is decoded twice, because a lone space would be stripped.
        if not self._decode([token, token]):
            return ""
        self._pending.append(token)
        with contextlib.suppress(Exception):  # tokenizers raises no narrower class
            if self._stream and (piece := self._stream.step(self._backend, token)):
                self._context, self._pending = self._pending, []
                return str(piece)
        piece = self.flush()
        if not piece or (piece.endswith(_PARTIAL) and not piece.endswith(_STRAY_BYTES)):
            return ""
        self._restart(self._pending)
        return piece

    def settle(self) -> str:
        """Return the text that is held back, and go on after it."""
        piece = self.flush() if self._pending else ""
        if piece:
            self._restart(self._pending)
        return piece

    def flush(self) -> str:
        """Return the text that `add` has held back, even if its last character is incomplete."""
        before, text = self._decode(self._context), self._decode(self._context + self._pending)
        shared = len(os.path.commonprefix([before, text]))  # noqa: RUF071  (not paths)
        # With byte fallback, a stray byte also spoils the characters just before it.
        is_intact = shared >= len(before.rstrip(_PARTIAL))
        return text[shared:] if is_intact else self._decode(self._pending)

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))
