"""Turns tokens into text as they come."""

import os
from collections.abc import Sequence
from typing import Any

_PARTIAL = "\ufffd"  # what a decoder shows for a character whose bytes have not all come
_MOST_PARTIAL = 64  # of those in a row, after which they are stray bytes and not worth waiting on


class Detokenizer:
    """Gives the text that each token adds.

    A token is decoded after those before it, since its leading space can depend on them, and a
    character can span several tokens.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start(list(prompt))

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_PARTIAL)
        piece = whole[self._given :]
        self._given += len(piece)
        if text and text == whole:
            self._start(self._pending)
        elif not piece and not self._decode([token, token]):  # twice, or a space would be stripped
            self._pending.pop()  # it has no text, and a run of such would take quadratic time
        elif len(text) - len(whole) > _MOST_PARTIAL:
            self._start(self._pending)
            return piece + text[len(whole) :]
        return piece

    def flush(self) -> str:
        """What is left, though its last character be incomplete."""
        return self._pending_text()[self._given :] if self._pending else ""

    def _start(self, context: list[int]) -> None:
        self._context, self._before = context, self._decode(context)
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens' text

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        shared = len(os.path.commonprefix([self._before, text]))  # noqa: RUF071  (not paths)
        if shared >= len(self._before.rstrip(_PARTIAL)):
            return text[shared:]
        return self._decode(self._pending)  # stray bytes have spoiled the context's characters too

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))
