"""A chat of many turns, on an engine that rereads only what each turn changes."""

from collections.abc import Generator
from typing import Any

from boostr.data.encoding import is_chat
from boostr.data.messages import Message
from boostr.generation.api import Piece
from boostr.generation.engine import Engine
from boostr.generation.options import resolve
from boostr.models import Decoder


class Conversation:
    def __init__(self, model: Decoder, system: str | None = None, **options: Any) -> None:
        if not is_chat(model.tokenizer, None, options.get("template_args") or {}):
            raise ValueError("this model has no chat template; use generate, with raw text")
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.messages = [*self._opening]
        self.reused = 0  # tokens of the latest prompt that were not read again
        self.finish_reason: str | None = None  # of the latest reply
        resolved = resolve(model, options)
        self._options, self._form = options, resolved.reply_format
        self._remembers = not resolved.label_trie  # a classifier was trained on single messages
        self._engine = Engine(model, max_rows=1)

    def clear(self) -> None:
        """Start afresh, with only the system message."""
        self.messages = [*self._opening]
        self._engine.forget_prefixes()

    def close(self) -> None:
        """As `Engine.close`, in which a later rank of a split model waits for the first."""
        self._engine.close()

    def say(self, text: str) -> Generator[Piece, None, None]:
        """Stream the reply. If it is interrupted, the part so far stays in the history."""
        asked = [*self.messages, {"role": "user", "content": text}]
        handle, self.finish_reason = self._engine.submit(asked, **self._options), None
        content, thought, tokens = "", "", []
        try:
            for delta in handle:
                content, thought = content + delta.content, thought + delta.reasoning_content
                tokens += delta.tokens
                self.finish_reason = delta.finish_reason
                yield Piece(delta.reasoning_content, delta.content)
        finally:
            handle.cancel()
            self.reused = handle.cached_tokens
            if self._remembers and (content or self.finish_reason):
                assert self._form is not None
                answer = {"content": self._form.as_written(content, tokens)}
                if thought := thought.strip():
                    answer["reasoning_content"] = self._form.as_written(thought, tokens)
                self.messages = [*asked, {"role": "assistant"} | answer]
