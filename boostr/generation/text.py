"""Turns tokens into text as they come, and finds stop strings in it."""

import os
from collections.abc import Sequence
from typing import Any

_PARTIAL = "\ufffd"  # what a decoder shows for a character whose bytes have not all come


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


class StopFilter:
    """Passes text on up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, piece: str, *, last: bool = False) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
