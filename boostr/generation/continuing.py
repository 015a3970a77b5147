"""Encodes a prompt that continues a caller's cache, and finds what of it is cached already."""

from collections.abc import Sequence

from boostr.data import encoding
from boostr.data.dialect import MARK, QUESTION
from boostr.data.messages import Message, normalized_messages
from boostr.generation.options import Options
from boostr.generation.prompts import Prompt, as_messages, encode, template_of
from boostr.models import Decoder

_MIN_REPEAT = 16  # tokens; fewer may be repeated by chance, or on purpose


def continued(model: Decoder, prompt: Prompt, options: Options) -> tuple[list[int], int]:
    """Return the prompt's ids, and how many of the first ones `options.cache` already holds."""
    whole, cache = encode(model, prompt, options), options.cache
    if cache is None or cache.batch_size != 1:
        return whole, 0
    turns = as_messages(model, prompt, options)
    found = whole, 0
    if held := cache.length():
        messages = normalized_messages(turns or [])
        shared = encoding.shared_length(whole, cache.known_ids())
        is_history = any(message["role"] == "assistant" for message in messages)
        if shared == held < len(whole) and (
            messages or held >= _MIN_REPEAT or cache.history.has_answer
        ):
            found = whole, held
        elif is_history or (not messages and shared >= _MIN_REPEAT):
            raise ValueError(
                f"the prompt repeats a history, but does not continue the {held} tokens that the "
                f"cache holds: only the first {shared} agree, of its {len(whole)}. Pass only what "
                "is new, or the whole history with a new cache"
            )
        elif (
            messages
            and cache.history.in_chat
            and messages[0]["role"] not in ("system", "developer")
        ):
            found = _next_turn(model, options, messages), 0
        else:
            found = encode(model, prompt, options, continues=True), 0
    cache.history.in_chat = turns is not None
    return found


def _next_turn(model: Decoder, options: Options, messages: Sequence[Message]) -> list[int]:
    """Return the ids that close the cached answer, add these messages, and open the next answer."""
    template = template_of(model, options)
    text = template.prompt_text([QUESTION, {"role": "assistant", "content": MARK}, *messages])
    before, found, after = text.partition(MARK)
    return encoding.encode_rendered(
        template.tokenizer, after if found else text, after=before + found
    )
