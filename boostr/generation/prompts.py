"""Turns a prompt of any form into token ids."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from boostr.data import media
from boostr.data.encoding import encode_sequel, encode_text, is_chat
from boostr.data.messages import is_message
from boostr.data.template import ChatTemplate, refuse_unseen
from boostr.generation.options import Options
from boostr.models import Decoder

Prompt = str | Sequence[Any] | Tensor


def encode(
    model: Decoder, prompt: Prompt, options: Options, *, continues: bool = False
) -> list[int]:
    """Return the prompt's ids. If it `continues` other tokens, it gets no start token."""
    given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if (messages := as_messages(model, given, options)) is not None:
        template = template_of(model, options)
        if options.grammar is not None and template.continues_an_answer(messages):
            raise ValueError(
                f"{options.grammar.name} constrains an answer from its start, so it cannot be used "
                "with a final message that is continued; remove one of the two"
            )
        ids = template.prompt_ids(messages)
        ids = without_start(model.tokenizer, ids) if continues else ids
    else:
        refuse_unseen(options.template_args, "the prompt")
        if not isinstance(given, str):
            ids = given
        elif continues:
            ids = encode_sequel(model.tokenizer, given)
        else:
            ids = encode_text(model.tokenizer, given, start=True)
    if (checked := token_ids(model, ids, "the prompt")) is None:
        for part in given if isinstance(given, list | tuple) else [given]:
            media.refuse_part(part)
        raise TypeError(
            f"a prompt is a string, a list of messages or a list of token ids, not {given!r:.80}"
        )
    if not checked:
        raise ValueError("the prompt is empty; the model needs at least one token to follow")
    return checked


def without_start(tokenizer: Any, ids: list[int]) -> list[int]:
    """Drop a conversation's start token, so that it can follow other tokens."""
    # Some models' BOS also opens every turn, but their tokenizer does not add it to a text.
    start = encode_text(tokenizer, "", start=True)
    return ids[1:] if ids[:1] == [tokenizer.bos_token_id] == start[:1] else ids


def as_messages(model: Decoder, prompt: Any, options: Options) -> Sequence[Any] | None:
    """Return the prompt as a conversation, or None if it is raw text or token ids."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        chat = is_chat(model.tokenizer, options.chat, options.template_args)
        return [{"role": "user", "content": prompt}] if chat else None
    if not (isinstance(prompt, Sequence) and prompt and all(map(is_message, prompt))):
        return None
    if options.chat is False:
        raise ValueError("chat=False takes a string or token ids, but the prompt is messages")
    return list(prompt)


def template_of(model: Decoder, options: Options) -> ChatTemplate:
    return ChatTemplate(model.tokenizer, options.template_args)


def token_ids(model: Decoder, given: Any, name: str) -> list[int] | None:
    """Return ids checked against the vocabulary, or None if these are not integers at all."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not _list_of(given, Integral):
        return None
    size = model.num_embeddings
    if outside := [token for token in given if not 0 <= token < size]:
        raise ValueError(f"{name} has token id {outside[0]}, outside the vocabulary of {size}")
    return list(map(int, given))


def _list_of(value: Any, kind: type) -> bool:
    listed = isinstance(value, Sequence) and not isinstance(value, bytes | bytearray)
    return listed and all(
        issubclass(one, kind) and one is not bool for one in set(map(type, value))
    )
