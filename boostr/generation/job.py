"""Answers the rows of a file of prompts."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from typing import Any

from boostr.errors import DataError
from boostr.files.encoding import is_chat
from boostr.files.fields import Chat
from boostr.files.prompt_rows import PromptRow
from boostr.files.rows import Pair
from boostr.generation import batch
from boostr.generation.options import Options
from boostr.generation.prompts import Prompt, encode
from boostr.models import Decoder


def answer_fields(logprobs: bool) -> tuple[str, ...]:
    return "text", "finish_reason", *("tokens", "logprobs") * logprobs, "error"


def answered(
    model: Decoder, rows: Iterator[PromptRow], options: Options, *, ready: bool, first: int
) -> Iterator[tuple[PromptRow, dict[str, Any]]]:
    """Each row with its `answer_fields`. `ready` and `first` are as for `batch.answers`."""
    taken: deque[PromptRow] = deque()

    def prompts() -> Iterator[Prompt | DataError]:
        for row in rows:
            taken.append(row)
            yield _prompt(model, row, options)

    for done in batch.answers(model, prompts(), options, ready=ready, first=first):
        if done.error is None:
            names = answer_fields(options.logprobs)[:-1]
            yield taken.popleft(), {name: getattr(done, name) for name in names}
        else:
            yield taken.popleft(), {"text": None, "finish_reason": "error", "error": done.error}


def _prompt(model: Decoder, row: PromptRow, options: Options) -> Prompt | DataError:
    prompt = row.prompt
    if isinstance(prompt, Pair):
        if not is_chat(model.tokenizer, options.chat):
            return prompt.opening
        prompt = prompt.as_chat()
    if not isinstance(prompt, Chat):
        return prompt
    own = dataclasses.replace(
        options, template_args={**options.template_args, **prompt.template_args}
    )
    try:
        return encode(model, prompt.messages, own)
    except ValueError as error:
        return DataError(str(error))
