"""Drafts tokens with the checkpoint's own multi-token prediction head."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from boostr.generation.drafting import Drafter
from boostr.generation.prefill import chunk_size
from boostr.models import Cache, Decoder
from boostr.models.journal import MOST_TOKENS
from boostr.models.mtp import MtpHead
from boostr.runtime import agreement

# Of the positions that the head has not read, it reads only this many. That bounds the memory of
# their hidden states, and the wait for the first draft after a long prompt.
_MOST_UNREAD = 4096
_LEAST_CAPACITY = 1024  # tokens; a cache of another size needs its steps recorded again


def own_drafter(model: Decoder) -> Drafter | None:
    """Return a drafter if the checkpoint has a head. Raises CheckpointError for a damaged one."""
    head = model.metadata.mtp.head_for(model) if model.metadata.mtp else None
    return None if head is None else HeadDrafter(model, head)


class HeadDrafter:
    """Guesses one token from the target's hidden state, and each further one from its own.

    The head's cache keeps only what it computed from the target's hidden states. What it computed
    from its own is dropped, even for guesses that were right. Positions that it never saw are left
    out, which can only make its guesses worse.
    """

    def __init__(self, model: Decoder, head: MtpHead) -> None:
        self._model, self._head = model, head
        self._unread: deque[tuple[int, Tensor]] = deque()  # as given to `observe`
        self._unread_count = 0
        self._cache: Cache | None = None
        self._settled = 0  # the cache's length without the guesses
        self._release: weakref.finalize[..., HeadDrafter] | None = None

    def observe(self, start: int, hidden: Tensor) -> None:
        self._unread.append((start, hidden))
        self._unread_count += len(hidden)
        while self._unread_count - len(self._unread[0][1]) >= _MOST_UNREAD:
            self._unread_count -= len(self._unread.popleft()[1])

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        unread = self._unread
        if count < 1 or not unread or unread[-1][0] + len(unread[-1][1]) != len(tokens) - 1:
            return []  # the hidden state before the last token is missing
        following = [tokens[at + 1] for start, h in unread for at in range(start, start + len(h))]
        try:
            cache = self._cache_for(self._settled + len(following) + count - 1)
        except MemoryError as error:
            agreement.confirm(error)
            return []
        if not 0 <= min(following) <= max(following) < self._model.num_embeddings:
            return []  # the target's own pass will say so
        ids = torch.tensor(following, device="cpu").to(cache.device, non_blocking=True)
        given = torch.cat([hidden for _, hidden in unread])
        size = chunk_size(cache.device)
        for start in range(0, len(ids), size):
            hidden = self._run(ids[start : start + size], given[start : start + size], cache)
        self._settled, self._unread_count = cache.length(), 0
        unread.clear()
        guesses = [self._likeliest(hidden)]
        while len(guesses) < count:
            hidden = self._run(guesses[-1], hidden, cache)
            guesses.append(self._likeliest(hidden))
        return torch.cat(guesses).tolist()

    def _likeliest(self, hidden: Tensor) -> Tensor:
        """Return an id [1] that the embedding has, even if the LM head is wider."""
        return self._model.compute_logits(hidden)[:, : self._model.num_embeddings].argmax(-1)

    def _run(self, ids: Tensor, hidden: Tensor, cache: Cache) -> Tensor:
        """Run ids [S] with the hidden states before them, and return the last output [1, D]."""
        pairs = torch.cat([self._model.embed_tokens(ids), hidden], -1)
        # A pass of several tokens is replayed only if it is tentative.
        with cache.tentative() if 1 < len(ids) <= MOST_TOKENS else nullcontext():
            out: Tensor = self._head(inputs_embeds=pairs[None], cache=cache).last_hidden_state
        return out[0, -1:]

    def _cache_for(self, length: int) -> Cache:
        """Return the cache without its guesses, and with room for `length` tokens."""
        head, old = self._head, self._cache
        if old is not None:
            old.trim(0, self._settled)
            if length <= old.max_length:
                return old
        capacity = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
        cache = head.cache_pool.take(1, capacity, head.device) or head.new_cache(1, capacity)
        if old is not None and self._release is not None:
            cache.restore(old)
            self._release()
        # The pool keeps the recorded steps for a later request.
        self._cache, self._release = cache, weakref.finalize(self, head.cache_pool.put, cache)
        self._release.atexit = False
        return cache
