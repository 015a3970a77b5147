"""Encodes a prompt that continues a caller's cache, and finds what of it is cached already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boostr.data import encoding
from boostr.data.dialect import ANSWER, MARK, QUESTION
from boostr.data.messages import Message, normalized_messages
from boostr.data.template import ChatTemplate
from boostr.generation.options import Options, resolve
from boostr.generation.prompts import Prompt, as_messages, encode, template_of, without_start
from boostr.generation.transcript import Transcript
from boostr.models import Cache, Decoder
from boostr.models.cache import History

_MIN_REPEAT = 16  # tokens; fewer may be repeated by chance, or on purpose


@dataclass
class _ChatHistory(History):
    transcript: Transcript | None = None


@dataclass(frozen=True)
class Continuation:
    """How a prompt goes on from a cache."""

    ids: list[int]
    cached: int = 0  # how many of the first ids the cache holds
    before: int = 0  # tokens in the cache that come before the ids
    transcript: Transcript | None = None  # if the prompt is a conversation

    def prepare(self, cache: Cache | None) -> None:
        """Drop the cached tokens that the prompt replaces, and record the conversation."""
        if cache is None:
            return
        if (kept := self.before + self.cached) < cache.length():
            cache.trim(0, kept)
        cache.histories[0] = history = _ChatHistory(**vars(cache.histories[0]))
        history.in_chat, history.transcript = self.transcript is not None, self.transcript
        # A user's next message may rewrite every reply since the last one, so a tool's result
        # leaves the mark before the first of those.
        is_new_question = self.transcript and self.transcript.messages[-1]["role"] == "user"
        history.marks = () if is_new_question else history.marks[:1]


def resolve_turn(model: Decoder, prompt: Prompt, given: Mapping[str, Any]) -> Options:
    """Resolve the options. A turn of a cached chat inherits the template's earlier arguments."""
    options = resolve(model, given)
    earlier = None if options.cache is None else _transcript_in(options.cache)
    if earlier is None or not (lasting := earlier.lasting_args):
        return options
    arguments = lasting | {k: v for k, v in options.template_args.items() if v is not None}
    if as_messages(model, prompt, replace(options, template_args=arguments)) is None:
        return options
    if earlier.toolset and given.get("tools") is None and "tools" not in options.template_args:
        given = {**given, "tools": earlier.toolset.definitions}
    return resolve(model, {**given, "template_args": arguments})


def header_length(model: Decoder, options: Options) -> int:
    """Return how many tokens at the end of a chat's prompt the next turn may rewrite.

    They are those after the last message's text, and one more in case it merges with them.
    """
    header, _ = template_of(model, options).dialect.answer_start
    return len(encoding.encode_sequel(model.tokenizer, header)) + 1


def reusable(cache: Cache, prompt: Sequence[int]) -> int:
    """Return how many of the prompt's tokens the cache can keep. The last one must be run."""
    shared = encoding.shared_length(prompt[:-1], cache.known_ids())
    return cache.nearest_trim(0, shared)


def continued(model: Decoder, prompt: Prompt, options: Options) -> Continuation:
    """Work out how the prompt goes on from `options.cache`, without changing the cache."""
    cache = options.cache
    if cache is None or cache.batch_size != 1:
        return Continuation(encode(model, prompt, options))
    messages = normalized_messages(as_messages(model, prompt, options) or [])
    history, held, known = cache.histories[0], cache.length(), cache.known_ids()
    roles = [message["role"] for message in messages]
    if held and roles[:1] == ["tool"] and "assistant" not in roles:  # it has no rendering alone
        return _next_turn(model, options, cache, messages)

    whole = encode(model, prompt, options)
    transcript = Transcript.of(messages, whole, options) if messages else None
    shared = encoding.shared_length(whole, known)
    repeats = shared == held and (messages or held >= _MIN_REPEAT or history.has_answer)
    if repeats or not held:
        if held == len(whole):
            raise ValueError(
                "the cache already holds the whole prompt, but its last token must be run to "
                f"start an answer; trim the cache to {held - 1} tokens, or use a new one"
            )
        return Continuation(whole, held, 0, transcript)
    is_history = "assistant" in roles if messages else shared >= _MIN_REPEAT
    has_system = bool(roles) and roles[0] in ("system", "developer")
    earlier = _transcript_in(cache) if known else None
    if is_history and earlier and earlier.starts_like(messages):
        return Continuation(whole, reusable(cache, whole), 0, transcript)
    if is_history or (has_system and history.in_chat):
        raise ValueError(
            f"the prompt repeats a history, but does not continue the {held} tokens that the "
            f"cache holds: only the first {shared} agree, of its {len(whole)}. Pass only the "
            "new turn, with no system message, or the whole history with a new cache"
        )
    if messages:
        return _next_turn(model, options, cache, messages)
    return Continuation(encode(model, prompt, options, continues=True), 0, held)


def _transcript_in(cache: Cache) -> Transcript | None:
    history = cache.histories[0]
    return history.transcript if isinstance(history, _ChatHistory) else None


def _next_turn(
    model: Decoder, options: Options, cache: Cache, messages: list[Message]
) -> Continuation:
    """Add new messages to the cache's conversation, or start one after the cached tokens."""
    known, transcript = cache.known_ids(), _transcript_in(cache)
    reply = known[len(transcript.prompt) :] if transcript else []
    # The caller may have trimmed the cache since, or run further turns through the model itself.
    is_intact = transcript and known == transcript.prompt + reply
    is_intact = is_intact and not any(token in options.end_tokens for token in reply)
    # Without a generation prompt, a reply has its own header and may be anyone's turn.
    if transcript and is_intact and (transcript.opens_answer or not reply):
        transcript = transcript.extended(model.tokenizer, reply, messages, options)
        ids = transcript.lead + _encoded(model, transcript)
        return Continuation(ids, reusable(cache, ids), 0, replace(transcript, prompt=ids))
    transcript = Transcript.of(messages, [], options)
    transcript = replace(transcript, lead=known, lead_is_chat=cache.histories[0].in_chat)
    ids = _encoded(model, transcript, follows=True)
    return Continuation(ids, 0, cache.length(), replace(transcript, prompt=known + ids))


def _encoded(model: Decoder, transcript: Transcript, *, follows: bool = False) -> list[int]:
    """Return the ids of a transcript's messages. They close any answer that its lead left open."""
    tokenizer, turns = model.tokenizer, [QUESTION, ANSWER]
    template = ChatTemplate(tokenizer, transcript.template_args)
    if not (follows or transcript.lead):
        return encoding.encode_rendered(tokenizer, transcript.rendered(template))
    closing = template.render(turns, prompt=False).partition(MARK)[2]
    is_closed = closing.strip() and tokenizer.decode(transcript.lead[-32:]).endswith(closing)
    has_system = transcript.messages[0]["role"] in ("system", "developer")
    if has_system or not (transcript.lead_is_chat or is_closed):  # a conversation starts here
        ids = encoding.encode_rendered(tokenizer, transcript.rendered(template))
        return without_start(tokenizer, ids)
    text = transcript.rendered(template, before=turns)
    cached = MARK + closing if is_closed and MARK + closing in text else MARK
    before, found, after = text.partition(cached)
    return encoding.encode_rendered(tokenizer, after if found else text, after=before + found)
