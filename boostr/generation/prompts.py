"""Turns a prompt of any form into token ids."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from boostr.generation.options import Options
from boostr.models import Decoder

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int] | Tensor

_SEAM = "\ufdd0\ufdef"  # noncharacters, which Unicode sets aside for a program's own use
_SEAM_IN_JSON = _SEAM.encode("unicode_escape").decode()


def encode(
    model: Decoder, prompt: Prompt, options: Options, *, continues: bool = False
) -> list[int]:
    """`continues` says that the text follows other tokens, and so needs no start token."""
    given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(given, str):
        tokenizer = model.tokenizer
        if options.chat or (options.chat is None and tokenizer.chat_template):
            ids = _chat(tokenizer, [{"role": "user", "content": given}], options, continues)
        else:
            ids = _sequel(tokenizer, given) if continues else _text(tokenizer, given, start=True)
    elif _list_of(given, Integral):
        ids = [int(token) for token in given]
    elif _list_of(given, Mapping):
        if options.chat is False:
            raise ValueError("chat=False takes a string or token ids, but the prompt is messages")
        ids = _chat(model.tokenizer, given, options, continues)
    else:
        raise TypeError(
            f"a prompt is a string, a list of messages or a list of token ids, not {given!r:.80}"
        )
    if not ids:
        raise ValueError("the prompt is empty; the model needs at least one token to follow")
    vocabulary = getattr(model.embed_tokens, "num_embeddings", model.config.vocab_size)
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise ValueError(
            f"the prompt has token id {outside[0]}, outside the vocabulary of {vocabulary}"
        )
    return ids


def _list_of(value: Any, kind: type) -> bool:
    listed = isinstance(value, Sequence) and not isinstance(value, bytes | bytearray)
    return listed and all(isinstance(item, kind) and not isinstance(item, bool) for item in value)


def _text(tokenizer: Any, text: str, *, start: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode, at character {error.start}") from None
    ids: list[int] = tokenizer.encode(text, add_special_tokens=start, verbose=False)
    doubled = start and ids[:2] == [tokenizer.bos_token_id] * 2  # the text had its own
    return ids[1:] if doubled else ids


def _sequel(tokenizer: Any, text: str) -> list[int]:
    """Encoded after a newline, since some tokenizers put a space before a text's first word."""
    lead, both = _text(tokenizer, "\n"), _text(tokenizer, "\n" + text)
    return both[len(lead) :] if both[: len(lead)] == lead else _text(tokenizer, text)


def _chat(
    tokenizer: Any, messages: Sequence[Message], options: Options, continues: bool
) -> list[int]:
    arguments = {"add_generation_prompt": True, **options.template_args, "tokenize": False}
    if not tokenizer.chat_template and not arguments.get("chat_template"):
        raise ValueError("this model has no chat template; give it a plain string, as raw text")
    if arguments.get("continue_final_message"):
        arguments["add_generation_prompt"] = False
    for message in messages:
        if "role" not in message or not ("content" in message or "tool_calls" in message):
            raise ValueError(f"a message needs a 'role' and 'content', but one is {message!r:.80}")
    try:
        rendered = tokenizer.apply_chat_template(_defused(tokenizer, messages), **arguments)
    except Exception as error:  # a template can raise anything, and often does so on purpose
        raise ValueError(f"the chat template refused the conversation: {error}") from error
    first, *others = rendered.replace(_SEAM_IN_JSON, _SEAM).split(_SEAM)
    ids = _text(tokenizer, first)
    # Some models' BOS also opens every turn, but then their tokenizer does not add it to a text.
    if continues and ids[:1] == [tokenizer.bos_token_id] == _text(tokenizer, "", start=True)[:1]:
        del ids[0]
    return ids + [token for part in others for token in _sequel(tokenizer, part)]


def _defused(tokenizer: Any, messages: Sequence[Message]) -> list[Message]:
    """With a seam inside any special token that a user or a tool spelled out.

    The two sides of a seam are encoded apart, so such text stays text and cannot end a turn.
    """
    added = tokenizer.added_tokens_decoder.values()
    specials = [re.escape(token.content) for token in added if token.special and token.content[1:]]
    pattern = re.compile("|".join(specials) or "(?!)")

    def defused(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: found[0][0] + _SEAM + found[0][1:], value)
        if isinstance(value, Mapping):
            return {key: defused(item) for key, item in value.items()}
        return [defused(item) for item in value] if isinstance(value, list) else value

    return [dict(m) if m["role"] in ("system", "assistant") else defused(m) for m in messages]
