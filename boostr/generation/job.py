"""Answers the rows of a file of prompts."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from typing import Any

from boostr.data.encoding import is_chat
from boostr.data.messages import Message
from boostr.data.prompt_rows import PromptRow
from boostr.data.rows import Chat, Pair
from boostr.errors import DataError
from boostr.generation import batch
from boostr.generation.options import Options
from boostr.generation.prompts import Prompt, encode, template_of
from boostr.models import Decoder


def answer_fields(logprobs: bool) -> tuple[str, ...]:
    return "text", "reasoning", "finish_reason", *("tokens", "logprobs") * logprobs, "error"


def answered(
    model: Decoder, rows: Iterator[PromptRow], options: Options, *, ready: bool, first: int
) -> Iterator[tuple[PromptRow, dict[str, Any]]]:
    """Yield each row with its `answer_fields`. `ready` and `first` are as in `answers`."""
    taken: deque[PromptRow] = deque()

    def prompts() -> Iterator[Prompt | DataError]:
        for row in rows:
            taken.append(row)
            yield _prompt(model, row, options)

    encoded = dataclasses.replace(options, template_args={})  # `prompts` has used them
    for done in batch.answers(model, prompts(), encoded, ready=ready, first=first):
        if done.error is None:
            names = answer_fields(options.logprobs)[:-1]
            values = {name: getattr(done, name) for name in names}
            yield taken.popleft(), {k: v for k, v in values.items() if v is not None}
        else:
            yield taken.popleft(), {"text": None, "finish_reason": "error", "error": done.error}


def _prompt(model: Decoder, row: PromptRow, options: Options) -> Prompt | DataError:
    prompt: Any = row.prompt
    if isinstance(prompt, DataError):
        return prompt
    if isinstance(prompt, Pair):
        chat = is_chat(model.tokenizer, options.chat, options.template_args)
        prompt = prompt.as_chat() if chat else prompt.opening
    try:
        if isinstance(prompt, Chat):
            if prompt.template_args:  # this refuses those that the template cannot show
                template_of(model, options).with_arguments(prompt.template_args)
            arguments = {**options.template_args, **prompt.template_args}
            options = dataclasses.replace(options, template_args=arguments)
            prompt = (
                prompt.messages
                if arguments.get("continue_final_message")
                else _without_answer(prompt)
            )
        return encode(model, prompt, options)
    except (TypeError, ValueError) as error:
        return DataError(str(error))


def _without_answer(chat: Chat) -> list[Message]:
    """A training file's conversations end with the right answer, which the model must not see."""
    *before, last = chat.messages or [{}]
    return before if before and last["role"] == "assistant" else chat.messages
