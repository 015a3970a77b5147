"""Encodes a prompt that continues a caller's cache, and finds what of it is cached already."""

from collections.abc import Sequence

from boostr.data import encoding
from boostr.data.dialect import MARK, QUESTION
from boostr.data.messages import Message, normalized_messages
from boostr.generation.options import Options
from boostr.generation.prompts import Prompt, as_messages, encode, template_of
from boostr.models import Decoder

_MIN_REPEAT = 16  # tokens; fewer may be repeated by chance, or on purpose
_ANSWER: Message = {"role": "assistant", "content": MARK}


def continued(model: Decoder, prompt: Prompt, options: Options) -> tuple[list[int], int]:
    """Return the prompt's ids, and how many of the first ones `options.cache` already holds."""
    whole, cache = encode(model, prompt, options), options.cache
    if cache is None or cache.batch_size != 1:
        return whole, 0
    turns, history = as_messages(model, prompt, options), cache.histories[0]
    found = whole, 0
    if held := cache.length():
        messages, known = normalized_messages(turns or []), cache.known_ids()
        roles, shared = [m["role"] for m in messages], encoding.shared_length(whole, known)
        is_history = "assistant" in roles if messages else shared >= _MIN_REPEAT
        has_system = bool(roles) and roles[0] in ("system", "developer")
        if shared == held and (messages or held >= _MIN_REPEAT or history.has_answer):
            if held == len(whole):
                raise ValueError(
                    "the cache already holds the whole prompt, but its last token must be run to "
                    f"start an answer; trim the cache to {held - 1} tokens, or use a new one"
                )
            found = whole, held
        elif is_history or (has_system and history.in_chat):
            raise ValueError(
                f"the prompt repeats a history, but does not continue the {held} tokens that the "
                f"cache holds: only the first {shared} agree, of its {len(whole)}. Pass only the "
                "new turn, with no system message, or the whole history with a new cache"
            )
        elif messages and not has_system:
            found = _next_turn(model, options, messages, known, history.in_chat), 0
        else:
            found = encode(model, prompt, options, continues=True), 0
    history.in_chat = turns is not None
    return found


def _next_turn(
    model: Decoder, options: Options, messages: Sequence[Message], known: list[int], in_chat: bool
) -> list[int]:
    """Return the ids that close any open answer, add these messages, and open the next answer."""
    template, turns = template_of(model, options), [QUESTION, _ANSWER]
    closing = template.render(turns, prompt=False).partition(MARK)[2]
    is_closed = closing.strip() and template.tokenizer.decode(known[-32:]).endswith(closing)
    if not (in_chat or is_closed):  # the cache holds raw text, so a conversation starts here
        return encode(model, messages, options, continues=True)
    text = template.prompt_text([*turns, *messages])
    cached = MARK + closing if is_closed and MARK + closing in text else MARK
    before, found, after = text.partition(cached)
    return encoding.encode_rendered(
        template.tokenizer, after if found else text, after=before + found
    )
