"""The answers that decode together, in the rows of one cache."""

import contextlib

from boostr.generation import passes, sampler
from boostr.generation.completion import Draft
from boostr.generation.options import Options
from boostr.models import Cache, Decoder


class Rows:
    """The cache keeps its shape for as long as it can, so that its recorded step stays valid."""

    def __init__(self, model: Decoder, options: Options) -> None:
        self._model, self._options = model, options
        self._cache: Cache | None = None
        self._drafts: dict[int, Draft] = {}  # by row of the cache
        self._cramped = False  # whether memory has run out, since a row last finished

    @property
    def vacancies(self) -> int:
        return 0 if self._cramped else self._options.batch_size - len(self._drafts)

    def give_way(self) -> bool:
        """Memory has run out. Says whether to try again, once there is a vacancy."""
        if not self._drafts:
            held, self._cache = self._cache is not None, None
            return held
        self._cramped = True
        return True

    def place(self, draft: Draft, source: Cache, source_row: int, later: list[Draft]) -> None:
        """Take in a draft whose prompt has been read."""
        rows, length = (
            (len(self._cache._lengths), self._cache.max_length) if self._cache else (0, 0)
        )
        if len(self._drafts) == rows or length < _room(draft):
            self._reshape(draft, later)
        assert self._cache is not None
        row = min(set(range(len(self._drafts) + 1)) - self._drafts.keys())
        self._cache._put(row, source, source_row)
        self._drafts[row] = draft

    def _reshape(self, draft: Draft, later: list[Draft]) -> None:
        """With room for the later drafts too if that fits, else with as many rows as fit."""
        if not self._drafts:
            self._cache = None
        present = [*self._drafts.values(), draft]
        rows = min(self._options.batch_size, len(present) + len(later))
        length = max(max(_room(d), len(d.prompt) + len(d.tokens)) for d in present)
        # The eighth is so that each slightly longer prompt does not cost a copy and a recording.
        wanted = max([length, *map(_room, later)]) * 9 // 8
        while (rows, wanted) != (len(present), length):
            with contextlib.suppress(MemoryError):
                return self._move(rows, wanted)
            rows, wanted = rows if wanted > length else max(rows // 2, len(present)), length
        self._move(rows, length)

    def _move(self, rows: int, length: int) -> None:
        cache = self._model.new_cache(rows, length)
        for row, old in enumerate(self._drafts):
            assert self._cache is not None
            cache._put(row, self._cache, old)
        self._cache, self._drafts = cache, dict(enumerate(self._drafts.values()))

    def step(self, *, shrink: bool, undisturbed: bool) -> None:
        """Add a token to each draft. With `shrink`, no more are to come."""
        assert self._cache is not None
        if shrink and 2 * len(self._drafts) <= len(self._cache._lengths):
            with contextlib.suppress(MemoryError):
                self._move(len(self._drafts), self._cache.max_length)
        for row, draft in [*self._drafts.items()]:
            try:
                if passes.goes_stale(self._model, self._cache, row, 1):
                    passes.refresh(self._model, self._cache, row, draft.prompt + draft.tokens, 1)
                self._cache = passes.with_room(self._cache, self._cache._lengths[row] + 1)
            except MemoryError as error:
                draft.fail(error)
                self._vacate(row)
        if not (rows := sorted(self._drafts)):
            return
        tokens = [0] * len(self._cache._lengths)
        for row in range(len(tokens)):
            if row in self._drafts:
                tokens[row] = self._drafts[row].tokens[-1]
            else:
                self._cache._lengths[row] = 0  # a vacant row idles at its first position
        logits = passes.decode(self._model, tokens, self._cache, undisturbed=undisturbed)
        logits = logits if len(rows) == len(tokens) else logits[rows]
        sampler.extend([self._drafts[row] for row in rows], logits, self._options)
        for row in rows:
            if self._drafts[row].finish_reason is not None:
                self._vacate(row)

    def _vacate(self, row: int) -> None:
        assert self._cache is not None
        self._cramped = False
        if self._drafts.pop(row).error is not None:  # a NaN would get through any mask
            for state in self._cache.layers:
                for tensor in state.tensors():
                    tensor[row] = 0


def _room(draft: Draft) -> int:
    return passes.room(len(draft.prompt), draft.budget)
