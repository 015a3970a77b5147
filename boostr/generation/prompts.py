"""Turns a prompt of any form into token ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from boostr.files.encoding import (
    Message,
    encode_rendered,
    encode_sequel,
    encode_text,
    is_chat,
    render,
)
from boostr.generation.options import Options
from boostr.models import Decoder

Prompt = str | Sequence[Message] | Sequence[int] | Tensor


def encode(
    model: Decoder, prompt: Prompt, options: Options, *, continues: bool = False
) -> list[int]:
    """`continues` says that the text follows other tokens, and so needs no start token."""
    given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(given, str):
        tokenizer = model.tokenizer
        if is_chat(tokenizer, options.chat):
            ids = _chat(tokenizer, [{"role": "user", "content": given}], options, continues)
        elif continues:
            ids = encode_sequel(tokenizer, given)
        else:
            ids = encode_text(tokenizer, given, start=True)
    elif _list_of(given, Mapping) and given:
        if options.chat is False:
            raise ValueError("chat=False takes a string or token ids, but the prompt is messages")
        ids = _chat(model.tokenizer, given, options, continues)
    else:
        ids = given
    if (checked := token_ids(model, ids, "the prompt")) is None:
        raise TypeError(
            f"a prompt is a string, a list of messages or a list of token ids, not {given!r:.80}"
        )
    if not checked:
        raise ValueError("the prompt is empty; the model needs at least one token to follow")
    return checked


def token_ids(model: Decoder, given: Any, name: str) -> list[int] | None:
    """A list of the model's ids, or None if these are not integers at all."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not _list_of(given, Integral):
        return None
    size = model._vocabulary
    if outside := [token for token in given if not 0 <= token < size]:
        raise ValueError(f"{name} has token id {outside[0]}, outside the vocabulary of {size}")
    return list(map(int, given))


def _list_of(value: Any, kind: type) -> bool:
    listed = isinstance(value, Sequence) and not isinstance(value, bytes | bytearray)
    return listed and all(
        issubclass(one, kind) and one is not bool for one in set(map(type, value))
    )


def _chat(
    tokenizer: Any, messages: Sequence[Message], options: Options, continues: bool
) -> list[int]:
    ids = encode_rendered(tokenizer, render(tokenizer, messages, options.template_args))
    # Some models' BOS also opens every turn, but then their tokenizer does not add it to a text.
    start = encode_text(tokenizer, "", start=True) if continues else []
    return ids[1:] if ids[:1] == [tokenizer.bos_token_id] == start[:1] else ids
