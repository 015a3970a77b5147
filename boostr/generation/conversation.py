"""A chat of many turns, which reads as little as it safely can a second time."""

from collections.abc import Generator
from typing import Any

from boostr.data.encoding import is_chat
from boostr.data.messages import Message
from boostr.generation import passes, single
from boostr.generation.completion import Draft
from boostr.generation.options import resolve
from boostr.generation.prompts import encode
from boostr.models import Cache, Decoder


class Conversation:
    def __init__(self, model: Decoder, system: str | None = None, **options: Any) -> None:
        if not is_chat(model.tokenizer, None, options.get("template_args") or {}):
            raise ValueError("this model has no chat template; use generate, with raw text")
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.reused = 0  # tokens of the latest prompt that were already in the cache
        self._model, self._options = model, resolve(model, options)
        self._cache: Cache | None = None
        self._cached: list[int] = []

    def say(self, text: str) -> Generator[str, None, None]:
        """Stream the reply. If it is interrupted, the part that came stays in the history."""
        model, asked = self._model, [*self.messages, {"role": "user", "content": text}]
        prompt = encode(model, asked, self._options)
        # Templates may rewrite earlier turns, and text need not encode to the tokens it came from.
        # State cannot rewind, so the cache serves only if all of it still stands.
        cache, self._cache = self._cache, None  # it comes back only after a whole answer
        self.reused = len(self._cached)
        if cache is None or self.reused >= len(prompt) or prompt[: self.reused] != self._cached:
            cache, self.reused = None, 0
        draft = Draft(model, prompt, self._options, streams=True, cached=self.reused)
        room = passes.room(len(prompt), draft.budget)
        cache = passes.with_room(cache or model.new_cache(1, room), room)
        try:
            row = single.Row(model, draft, cache)
            yield from single.write(model, draft, self._options, row=row)
            self._cache, self._cached = row.cache, prompt + draft.tokens
        finally:
            if draft.pieces or draft.finish_reason:
                self.messages = [*asked, {"role": "assistant", "content": "".join(draft.pieces)}]
