"""A chat of many turns, which keeps its cache from one turn to the next."""

from collections.abc import Generator
from typing import Any

from boostr.data.encoding import is_chat
from boostr.data.messages import Message
from boostr.generation.api import Piece, steps
from boostr.generation.continuing import header_length, reusable
from boostr.generation.options import resolve
from boostr.generation.prompts import encode
from boostr.generation.request import Request
from boostr.generation.runner import Runner
from boostr.models import Decoder


class Conversation:
    def __init__(self, model: Decoder, system: str | None = None, **options: Any) -> None:
        if not is_chat(model.tokenizer, None, options.get("template_args") or {}):
            raise ValueError("this model has no chat template; use generate, with raw text")
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.reused = 0  # tokens of the latest prompt that were already in the cache
        self.finish_reason: str | None = None  # of the latest reply
        self._model, self._options = model, resolve(model, options)
        self._cache = model.new_cache(1, 1)

    def say(self, text: str) -> Generator[Piece, None, None]:
        """Stream the reply. If it is interrupted, the part so far stays in the history."""
        model, asked = self._model, [*self.messages, {"role": "user", "content": text}]
        prompt = encode(model, asked, self._options)
        # Templates may rewrite earlier turns, and text need not encode to the tokens it came from.
        self.reused = reusable(self._cache, prompt)
        options, header = self._options, header_length(model, self._options)
        request = Request(model, prompt, options, streams=True, cached=self.reused, header=header)
        if self.reused:
            self._cache.trim(0, self.reused)
        else:
            self._cache.reset()
        self._cache.histories[0].marks = ()  # this turn makes its own
        self._cache = self._cache.with_capacity(request.capacity)
        runner = Runner(model, cache=self._cache)
        try:
            yield from steps(runner, request)
        finally:
            self._cache = runner.cache or self._cache  # it grows if the answer is very long
            self.finish_reason = request.finish_reason
            if (reply := request.reply) and (reply.pieces or request.finish_reason):
                answer = {"content": reply.form.as_written(reply.text, request.tokens)}
                if thought := reply.reasoning:
                    answer["reasoning_content"] = reply.form.as_written(thought, request.tokens)
                self.messages = [*asked, {"role": "assistant"} | answer]
