"""The runner of an `Engine`, whose requests come from many callers and must not harm each other."""

from collections.abc import Callable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from boostr.generation import prefill
from boostr.generation.next_tokens import add_tokens, failing
from boostr.generation.reader import SNAPSHOT_EVERY, Reader, select
from boostr.generation.request import Request
from boostr.generation.runner import Runner
from boostr.generation.shared_scores import SharedScores
from boostr.lora.rows import RowAdapted
from boostr.models import Cache, Decoder
from boostr.models.cache_pool import bucketed_rows
from boostr.models.rows import HUGE_PAGE_LENGTH, Rows
from boostr.models.state import bytes_of
from boostr.runtime import agreement, memory
from boostr.runtime.devices import captures_graphs

# A decode step between two prompts delays the second's first token, and steps are cheapest by the
# token once every row is full. So the running answers get few steps while prompts are waiting.
_TOKENS_FOR_A_STEP = 128  # of short prompts that are read in a row
_STEPS_FOR_A_SLICE = 8  # between the slices of a long prompt
# On a GPU, new storage means capturing every batch size's graph again. So it has all the rows, and
# up to this many tokens in each, if that takes no more than a quarter of the free memory.
_AMPLE_LENGTH, _AMPLE_SHARE = 4096, 4


class SharedRunner(Runner):
    """Reads prompts in slices, keeps their prefixes, and fails only the request that is at fault.

    `model` is `base`, or `base` with adapters. `budget` is the prefix store's, in bytes.
    """

    def __init__(self, model: Decoder, base: Decoder, max_rows: int, budget: int) -> None:
        super().__init__(model, max_rows)
        self.lockstep = None  # an engine's ranks are kept in step by their leader's orders
        self.reader = Reader(model, base, budget)
        self.scores = SharedScores(model, self.reader)
        self._storage: Rows | None = None
        self._is_ample = False  # whether the storage is small enough to keep while idle
        self._changes = 0  # the reader's count when the storage was made
        self._read = 0  # prompt tokens since the last decode step
        self._retried: WeakSet[Request] = WeakSet()  # those that once ran out of memory alone

    @property
    def is_ahead(self) -> bool:
        return self._next_logits is not None

    def begin_step(self, trusted: bool) -> None:
        super().begin_step(trusted)
        if not trusted and self._rows:
            self.reader.check_model()

    @torch.no_grad()
    def prefill(self, waiting: Sequence[Request]) -> Sequence[Request]:
        """Read a slice of a prompt, or a few short ones. Return those with a token or an end."""
        self._save_due()
        reader = self.reader
        request, self.steps_owed = reader.choose(waiting), 0
        select(self._model, request.adapter)
        try:
            if request not in reader.readings:
                self._admit(request, lambda: reader.begin(request))
            if request.error is not None:
                return [request]
            free_rows = self.max_rows - len(self._rows) - len(self._prefilled)
            if request is waiting[0] and len(group := reader.group(waiting[:free_rows])) > 1:
                return self._prefill_group(group)
            reading, speculation = reader.readings[request], self._speculation_of(request)
            count = reading.stops[0] - reading.cache.length()
            out = reader.read(request)
            if speculation is not None:
                speculation.observe(reading.cache, out)
            self._read += count
            self.steps_owed = int(self._read >= _TOKENS_FOR_A_STEP)
            if reading.stops:
                is_long = len(request.prompt) - reading.cache.length() >= _TOKENS_FOR_A_STEP
                self.steps_owed *= _STEPS_FOR_A_SLICE * is_long
                return []
            self._prefilled[request] = reader.readings.pop(request).cache, 0
            if request.finish_reason is None:
                add_tokens([request], out.logits[:, -1])
        except MemoryError as error:
            agreement.confirm(error)
            self.release(request)
            if self._rows:  # it starts again when one of those has ended
                raise
            if request not in self._retried:
                self._retried.add(request)
                while self.free_memory():
                    pass
                return []
            request.fail(error)
        except Exception as error:
            agreement.confirm(error)
            request.fail(error)
        return [request]

    def _prefill_group(self, group: Sequence[Request]) -> Sequence[Request]:
        if (read := self.reader.read_group(group)) is None:
            return []
        cache, logits, count = read
        self._read += count
        self.steps_owed = int(self._read >= _TOKENS_FOR_A_STEP)
        self._prefilled |= {request: (cache, row) for row, request in enumerate(group)}
        add_tokens(group, logits, apart=True)
        return group

    def place(self, request: Request, upcoming: Sequence[Request]) -> None:
        """Copy a prefilled request into a free row. Raises MemoryError if there can be none."""
        length = len(request.prompt) + 1
        if not self._rows and self._changes != self.reader.changes:
            self._storage = self.cache = None  # the model's states may have other shapes now
        with failing(request, unless=MemoryError):
            count = len(self._rows) + 1
            self._admit(request, lambda: self._fit(count, length).require_room(length))
            if request.error is None:
                super().place(request, upcoming)

    @torch.no_grad()
    def decode(self, *, may_shrink: bool) -> None:
        """Add a token to each request that has a row. `may_shrink` says that no other waits."""
        self._read, self._is_alone = 0, may_shrink and len(self._rows) == 1
        try:
            self._save_due()
            self._fit(len(self._rows), 0).note_step(self._size_for(len(self._rows)))
            select(self._model, next(iter(self._rows)).adapter)  # for a lone one's speculation
            super().decode(may_shrink=False)
        except Exception as error:
            agreement.confirm(error)
            if len(self._rows) == 1:
                next(iter(self._rows)).fail(error)
            else:
                self._decode_apart()

    @torch.no_grad()
    def release(self, request: Request) -> None:
        """Keep a request's tokens in the store, and free whatever it holds."""
        row = self._rows.get(request)
        select(self._model, request.adapter)
        if request.error is None:
            with failing(request):
                self._save(request)
        with failing(request):
            super().release(request)
        self.reader.release(request)
        if row is not None and self._storage is not None:
            # Idle rows decode dummy tokens, so the last request to leave empties those too.
            for emptied in [row] if self._rows else range(self._storage.cache.batch_size):
                self._storage.empty_row(emptied)

    def free_memory(self) -> bool:
        self._storage = None
        return super().free_memory() or self.reader.store.clear()

    def rest(self) -> None:
        """With no request left, give back the rows' memory, unless there is plenty on a GPU."""
        if self._storage is not None and (self._storage.is_lazy or self._is_ample):
            self._storage.rest()
        else:
            self._storage = self.cache = None

    def _save_due(self) -> None:
        for request in filter(self.reader.is_due, self._rows):
            self._save(request)

    def _save(self, request: Request) -> None:
        if request in self._prefilled:
            self.reader.save(request, *self._prefilled[request])
        elif request in self._rows and self.cache is not None:
            self._settle()
            self.reader.save(request, self.cache, self._rows[request])

    def _settle(self) -> None:
        """Undo what a lone request has drafted beyond its last token."""
        if speculation := self._lone_speculation():
            select(self._model, next(iter(self._rows)).adapter)
            speculation.settle()

    def _sample(self, logits: Tensor) -> None:
        if len(self._rows) == 1:
            return super()._sample(logits)
        self._checked &= not any(request.options.logits_processor for request in self._rows)
        add_tokens([*self._rows], logits, apart=True)

    def _decode_apart(self) -> None:
        """After a step has raised an exception, make it for each request alone, to find whose."""
        cache = self.cache
        assert cache is not None
        for request, row in self._rows.items():
            with failing(request):
                select(self._model, request.adapter)
                tokens = request.prompt + request.tokens
                own = self._model.new_cache(1, len(tokens))
                if cache.known_ids(row) == tokens[:-1]:  # or else the step left the row torn
                    own.copy_row(0, cache, row)
                if own.crosses_rope_switch(0, 1):
                    own.reset_row(0)
                logits = prefill.extend(self._model, tokens[own.length() :], own)
                cache.restore(own, row)
                add_tokens([request], logits)
        for row in set(range(cache.batch_size)).difference(self._rows.values()):
            cache.reset_row(row)

    def _forward(self, tokens: Sequence[int] | Tensor) -> Tensor:
        if isinstance(self._model, RowAdapted):
            adapters = {row: request.adapter for request, row in self._rows.items()}
            self._model.select([adapters.get(row) for row in range(len(tokens))])
        return super()._forward(tokens)

    def _make_room(self, request: Request, row: int, new: int) -> Cache:
        assert self.cache is not None
        held = self.cache.length(self._rows[request])
        if held + new > self.cache.max_length or held % SNAPSHOT_EVERY == 0:
            count = len(self._rows)
            self._with_memory(lambda: self._fit(count, held + new).require_room(SNAPSHOT_EVERY))
        select(self._model, request.adapter)
        return super()._make_room(request, self._rows[request], new)

    def _free_row(self, request: Request, upcoming: Sequence[Request]) -> tuple[Cache, int]:
        assert self.cache is not None
        return self.cache, min(set(range(self.cache.batch_size)).difference(self._rows.values()))

    def _fit(self, count: int, length: int) -> Rows:
        """Make the cache the cheapest batch for `count` requests, with room for `length` tokens."""
        size, storage = self._size_for(count), self._storage
        if storage is None or storage.count < count or storage.max_length < length:
            storage = self._enlarge(size, count, length)
        if (size := storage.cheapest(min(size, storage.count))) != storage.cache.batch_size:
            self._settle()
            self._move(storage, storage.resize(size, [*self._rows.values()]))
        return storage

    def _size_for(self, count: int) -> int:
        return min(bucketed_rows(count), self.max_rows)

    def _enlarge(self, size: int, count: int, length: int) -> Rows:
        """Move to new storage, with room to spare if memory allows."""
        self._settle()
        model, old = self._model, self.cache
        held = [old.length(row) + 1 for row in self._rows.values()] if old else []
        if not held:
            old = self._storage = self.cache = None
        length = max([length, *held])
        roomy = max(1 << (length - 1).bit_length(), HUGE_PAGE_LENGTH)
        is_lazy = memory.has_lazy_pages(model.device)
        spare = self.max_rows if is_lazy else 1 << (size - 1).bit_length()
        storage = None
        ample = self._ample_length(roomy) if captures_graphs(model.device) else 0
        ample = agreement.least(ample, "an ample length")
        with agreement.suppress(MemoryError):
            rows = self.max_rows if ample else min(spare, self.max_rows)
            storage = Rows(model, rows, ample or roomy, size)
        is_ample = bool(storage and ample)
        storage = storage or Rows(model, count, length + -length % SNAPSHOT_EVERY, count)
        storage.require_room(sum(held) // max(len(held), 1), len(held))
        for row, source in enumerate(self._rows.values()):
            assert old is not None
            storage.cache.copy_row(row, old, source)
        self._changes = self._changes if held else self.reader.changes
        self._move(storage, range(len(held)))
        self._is_ample = is_ample
        return storage

    def _ample_length(self, least: int) -> int:
        """Return a length, of `least` or more, that all the rows can easily have, or else 0."""
        model, length = self._model, max(least, _AMPLE_LENGTH)
        share = (memory.free_memory(model.device) or 0) // _AMPLE_SHARE
        while length >= least:
            is_needless = length // 2 >= max(model.config.context_length or length, least)
            if not is_needless and bytes_of(model.cache_spec(self.max_rows, length)) <= share:
                return length
            length //= 2
        return 0

    def _move(self, storage: Rows, places: Sequence[int]) -> None:
        self._storage, self.cache, self._checked = storage, storage.cache, False
        self._rows = dict(sorted(zip(self._rows, places, strict=True), key=lambda pair: pair[1]))

    def _admit(self, request: Request, allocate: Callable[[], None]) -> None:
        """Allocate for a new request, or fail it if neither waiting nor the store could help."""
        try:
            return allocate()
        except MemoryError as error:
            agreement.confirm(error)
            if self._rows and not agreement.everywhere(self._could_fit_alone(request), "fitting"):
                return request.fail(error)
        self._with_memory(allocate)

    def _could_fit_alone(self, request: Request) -> bool:
        model, storage = self._model, self._storage
        if storage is None or (free := memory.free_memory(model.device)) is None:
            return True

        def size(length: int) -> int:
            return bytes_of(model.cache_spec(1, max(length, 1)))

        rows = [storage.max_length] * storage.count
        if storage.is_lazy:
            rows = storage.cache.lengths.tolist()
        prompts = [len(other.prompt) for other in (*self.reader.readings, *self._prefilled)]
        held = self.reader.store.size + sum(map(size, rows + prompts))
        return 2 * size(len(request.prompt)) <= free + held  # its own cache, and then its row

    def _with_memory(self, allocate: Callable[[], None]) -> None:
        """Running requests come before kept prefixes."""
        try:
            allocate()
        except MemoryError as error:
            agreement.confirm(error)
            if not self.reader.store.clear():
                raise
            allocate()
