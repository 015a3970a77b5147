"""A prompt for a caller's cache that already holds tokens: what is new, and what it repeats."""

from collections.abc import Sequence

from boostr.data import encoding
from boostr.data.dialect import MARK, QUESTION
from boostr.data.messages import Message, normalized_messages
from boostr.generation.options import Options
from boostr.generation.prompts import Prompt, as_messages, encode, template_of
from boostr.models import Decoder

_TELLING = 16  # tokens; fewer may be repeated by chance, or on purpose


def continued(model: Decoder, prompt: Prompt, options: Options) -> tuple[list[int], int]:
    """The prompt's ids, and how many at their start `options.cache` holds already."""
    whole, cache = encode(model, prompt, options), options.cache
    if cache is None or len(cache._lengths) != 1:
        return whole, 0
    turns = as_messages(model, prompt, options)
    found = whole, 0
    if held := cache._lengths[0]:
        messages = normalized_messages(turns or [])
        shared = encoding.shared_length(whole, cache._known_ids())
        is_history = any(message["role"] == "assistant" for message in messages)
        if shared == held < len(whole) and (messages or held >= _TELLING or cache._has_answer):
            found = whole, held
        elif is_history or (not messages and shared >= _TELLING):
            raise ValueError(
                f"the prompt repeats a history, but does not continue the {held} tokens that the "
                f"cache holds: only the first {shared} agree, of its {len(whole)}. Pass only what "
                "is new, or the whole history with a new cache"
            )
        elif messages and cache._in_answer and messages[0]["role"] not in ("system", "developer"):
            found = _next_turn(model, options, messages), 0
        else:
            found = encode(model, prompt, options, continues=True), 0
    cache._in_answer = turns is not None
    return found


def _next_turn(model: Decoder, options: Options, messages: Sequence[Message]) -> list[int]:
    """What closes the answer in the cache, then these messages, and the opening of the next."""
    template = template_of(model, options)
    text = template.prompt_text([QUESTION, {"role": "assistant", "content": MARK}, *messages])
    before, found, after = text.partition(MARK)
    return encoding.encode_rendered(
        template.tokenizer, after if found else text, after=before + found
    )
