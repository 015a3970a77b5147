"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any

from boostr.generation import passes, sampler
from boostr.generation.completion import Completion, Draft
from boostr.generation.options import Options, resolve
from boostr.generation.prompts import Prompt, encode
from boostr.models import Cache, Decoder


def generate(model: Decoder, prompt: Prompt, **options: Any) -> Completion:
    """Answer a string, a list of chat messages, or a list of token ids.

    With a chat template a string is a user's message; without one, or with `chat=False`, it is raw
    text. The options are those of `Options`, and default to the checkpoint's.
    """
    settings = resolve(model, options)
    draft = begin(model, prompt, settings)
    for _ in write(model, draft, settings):
        pass
    return draft.completion()


def stream(model: Decoder, prompt: Prompt, **options: Any) -> Iterator[str]:
    """Like `generate`, but gives the text piece by piece. Bad arguments raise at once."""
    settings = resolve(model, options)
    pieces = write(model, begin(model, prompt, settings, streams=True), settings, shared=True)
    return (piece for piece in pieces if piece)


def begin(model: Decoder, prompt: Prompt, options: Options, *, streams: bool = False) -> Draft:
    continues = options.cache is not None and any(options.cache._lengths)
    return Draft(
        model, encode(model, prompt, options, continues=continues), options, streams=streams
    )


def write(model: Decoder, draft: Draft, options: Options, *, shared: bool = False) -> Iterator[str]:
    """Finish a draft, giving for each token drawn the text that it frees, which may be none.

    `shared` says that whoever takes the text might change the model in between.
    """
    cached = len(draft.prompt) - len(draft.unread)
    knows_all = options.cache is None or options.cache._lengths == [cached]

    def ready(cache: Cache, new: int) -> Cache:
        if knows_all and passes.goes_stale(model, cache, 0, new):
            passes.refresh(model, cache, 0, draft.prompt + draft.tokens, new)
        return passes.with_room(cache, cache._lengths[0] + new)

    if options.cache is None:
        room = passes.room(len(draft.prompt), draft.budget)
        cache, logits = passes.prefill_own(model, draft.unread, room)
    else:
        cache = ready(options.cache, len(draft.unread))
        logits = passes.prefill(model, draft.unread, cache)
    private = not (shared or options.logits_processor)  # none of the caller's code runs meanwhile
    while draft.finish_reason is None:
        count, given = len(draft.tokens), len(draft.pieces)
        choice = sampler.Choice([draft], logits, options)
        # A GPU starts on the next step before the token is read, and so never waits for Python.
        ahead = private and options.cache is None and cache.replay.asynchronous
        if ahead := ahead and count + 1 < draft.budget and passes.unobserved(model):
            cache = ready(cache, 1)
            logits = passes.decode(model, choice.ids, cache, undisturbed=count > 0)
        choice.add()
        if draft.error is not None:
            raise draft.error
        piece = "".join(draft.pieces[given:])
        # A caller's cache must hold every token that has been given out, even if the stream is
        # dropped there. With a cache of our own the text can go first, and the last token unread.
        if options.cache is None:
            yield piece
        unread = len(draft.tokens) > count and not ahead
        if unread and (draft.finish_reason is None or options.cache):
            cache = ready(cache, 1)
            undisturbed = count > 0 and private
            logits = passes.decode(model, draft.tokens[-1:], cache, undisturbed=undisturbed)
        if options.cache is not None:
            yield piece
    if options.cache is None:
        passes.release(model, cache)
