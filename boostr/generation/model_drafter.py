"""Drafts with a second, smaller model that has the same tokenizer."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from boostr.data.encoding import shared_length
from boostr.generation import prefill
from boostr.keywords import Flag, validated
from boostr.models import Cache, Decoder
from boostr.models.cache_pool import bucketed
from boostr.models.decoder import unwrapped
from boostr.models.inputs import id_column, vouched
from boostr.models.overrides import runs_as

_FORWARD = Decoder.forward
_FEW = 8  # unread tokens, up to which replayed steps are faster than a pass that is not replayed
_SPARE = 16  # tokens of room for a draft after the longest answer
_agreeing: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()  # tokenizers already compared


class ModelDrafter:
    """Guesses greedily. It reads nothing until it is asked, so a draft that is never used is free.

    When the sequence outgrows its context, it starts again from the latest half of that.
    """

    def __init__(self, model: Decoder, capacity: int, vocabulary: int) -> None:
        """`capacity` is the expected length of the sequence, and `vocabulary` the target's."""
        self._model, self._vocabulary = model, min(vocabulary, model.num_embeddings)
        capacity = bucketed(capacity, 1, model.device) + _SPARE
        self._capacity = min(capacity, model.config.context_length or capacity)
        self._cache: Cache | None = None
        self._start = 0  # the position in the sequence of the cache's first token
        self._read = 0  # where the sequence ended at the last draft
        self._guessed: list[int] = []  # what the cache holds after that

    def observe(self, start: int, hidden: Tensor) -> None:
        """It needs only the tokens."""

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        model, count = self._model, min(count, max(self._capacity // 2, 1))
        if self._cache is None:
            pooled = model.cache_pool.take(1, self._capacity, model.device)
            self._cache = pooled or model.new_cache(1, self._capacity)
        cache = self._cache
        if len(tokens) + count - 1 - self._start > self._capacity:
            self._start = max(len(tokens) - max(self._capacity // 2, 1), 0)
            cache.reset_row(0)
        elif cache.length():
            right = shared_length(self._guessed, tokens[self._read : -1])
            cache.trim(0, cache.nearest_trim(0, self._read + right - self._start))
        size = model.num_embeddings  # the target's vocabulary may be padded further
        unread = [t if 0 <= t < size else 0 for t in tokens[self._start + cache.length() :]]
        if len(unread) > _FEW:
            ids = prefill.extend(model, unread, cache)[:, : self._vocabulary].argmax(-1, True)
        else:
            for token in unread:
                ids = self._step(id_column([token], cache.device, is_private=False), trusted=False)
        if count > 1 and cache.needs_marks:  # one copy of the state for the whole draft
            cache.histories[0].marks = ()
            cache.mark()
        guesses = [ids]
        while len(guesses) < count:
            guesses.append(self._step(guesses[-1], trusted=len(guesses) > 1))
        draft: list[int] = torch.cat(guesses, 1)[0].tolist()
        self._read, self._guessed = len(tokens), draft[:-1]
        return draft

    def close(self) -> None:
        """Keep the recorded step for a later request."""
        if self._cache is not None and runs_as(self._model, _FORWARD):
            self._model.cache_pool.put(self._cache)
        self._cache = None

    def _step(self, ids: Tensor, trusted: bool) -> Tensor:
        """Run ids [1, 1], and return the likeliest next ones. Both are ids that the model has."""
        assert self._cache is not None
        if runs_as(self._model, _FORWARD):
            vouched(ids, self._model.num_embeddings)
        self._cache.replay.trusted = trusted
        try:
            logits: Tensor = self._model(ids, cache=self._cache).logits
        finally:
            self._cache.replay.trusted = False
        return logits[:, -1, : self._vocabulary].argmax(-1, True)


def flag_or_model(value: Any) -> Any:
    """Validate the option `speculate`."""
    try:
        if isinstance(value, torch.nn.Module):
            return unwrapped(value)
        return validated("speculate", value, Flag)
    except (TypeError, ValueError):
        raise ValueError("it should be True, False or a model from boostr.load") from None


def check_tokenizers(target: Decoder, draft: Decoder) -> None:
    """Raise ValueError if an id is different text to the two models. Added tokens may differ."""
    load, load_draft = target.metadata.load_tokenizer, draft.metadata.load_tokenizer
    if load is None or load_draft is None or load == load_draft:
        return
    first, second = load(), load_draft()
    if second in (agreeing := _agreeing.setdefault(first, WeakSet())):
        return
    ours, theirs = _ordinary_tokens(first), _ordinary_tokens(second)
    if different := [n for n in ours.keys() & theirs.keys() if ours[n] != theirs[n]]:
        number = min(different)
        raise ValueError(
            f"the draft model has another tokenizer: token {number} is {theirs[number]!r} to it, "
            f"and {ours[number]!r} to the model. Choose a smaller model of the same family"
        )
    agreeing.add(second)


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    vocabulary = getattr(tokenizer, "backend_tokenizer", tokenizer).get_vocab()
    added = tokenizer.added_tokens_decoder
    return {number: text for text, number in vocabulary.items() if number not in added}
