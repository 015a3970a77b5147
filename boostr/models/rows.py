"""The rows in which an engine decodes: caches of several batch sizes over the same tensors.

A pass costs time for every row of its cache, so the batch size has to follow the number of
requests. Each size keeps its recorded step, and changing size moves only the rows that lie beyond.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter

from torch import Tensor

from boostr.models.cache import Cache, History
from boostr.models.decoder import Decoder
from boostr.models.state import bytes_of
from boostr.runtime import agreement
from boostr.runtime.memory import allocate, allocate_lazily, has_lazy_pages, require_memory

# Huge pages are faster, but a row's first token would take all the pages of its full length.
HUGE_PAGE_LENGTH = 512
# Recording one layer's step takes a CPU about as long as one token's pass through so many weights.
_WEIGHTS_FOR_A_RECORDING, _MOST_IDLE_TOKENS = 10**9, 128


class Rows:
    """`count` rows of `max_length` tokens. One batch size is in use at a time: that of `cache`.

    Rows beyond that size are empty. Raises MemoryError if the rows cannot be had.
    """

    def __init__(self, model: Decoder, count: int, max_length: int, size: int) -> None:
        self.count, self.max_length = count, max_length
        self._model, self._caches = model, dict[int, Cache]()
        self._layers = model.cache_spec(count, max_length)
        leaves = [leaf for state in self._layers for leaf in state._leaves()]
        # A user's mixer may replace its state's tensors, so each size then has its own.
        self._is_shared = all(leaf._is_built_in() for leaf in leaves)
        self.is_lazy = self._is_shared and has_lazy_pages(model.device)
        self._sparse: list[Tensor] = []  # the tensors in small pages
        self._releases: list[Callable[..., None] | None] = [None, None]  # of the others, and those
        if self._is_shared:
            is_long = self.is_lazy and max_length > HUGE_PAGE_LENGTH
            sparse = [t for leaf in leaves if is_long and leaf._by_slot() for t in leaf.tensors()]
            with agreement.all_or_none("the rows"):
                self._allocate(sparse)
        self.cache = self._cache_of(size)
        self._idle_tokens: Counter[int] = Counter()  # decoded in vain, by the size that was wanted
        weights = 12 * model.config.hidden_size**2  # of a layer, roughly
        self._patience = min(_WEIGHTS_FOR_A_RECORDING // weights, _MOST_IDLE_TOKENS)

    def cheapest(self, size: int) -> int:
        """Return `size`, or a larger one until its idle rows have cost as much as a recording.

        A batch that is filling or draining passes through most sizes in a few steps.
        """
        if self._idle_tokens[size] >= self._patience or size >= max(self._caches):
            return size
        recorded = (n for n, cache in self._caches.items() if n >= size and cache.replay.recorded)
        return agreement.leaders(min(recorded, default=size), "the batch size")

    def note_step(self, wanted: int) -> None:
        """Count a decode step for which a batch of the size `wanted` would have been enough."""
        self._idle_tokens[wanted] += max(self.cache.batch_size - wanted, 0)

    def resize(self, size: int, used: Sequence[int]) -> list[int]:
        """Change the batch size, and return where the `used` rows are now."""
        old, new = self.cache, self._cache_of(size)
        holes = (row for row in range(size) if row not in used)
        places = [row if row < size else next(holes) for row in used]
        for place, row in zip(places, used, strict=True):
            (old if self._is_shared else new).copy_row(place, old, row)
        if not self._is_shared:
            old.reset()
        else:
            for row in range(old.batch_size):
                if row not in places:
                    self.empty_row(row)
            old._settle()
            old._tentative.drafts = {}
            for row in places:
                new._lengths[row], new.histories[row] = old._lengths[row], old.histories[row]
                old._lengths[row], old.histories[row] = 0, History()
        self.cache = new
        return places

    def empty_row(self, row: int) -> None:
        """Reset a row, and give back the pages that a long request took."""
        held = self.cache.length(row)
        self.cache.reset_row(row)
        if held and (release := self._releases[1]):
            for tensor in self._sparse:
                release(tensor[row])

    def rest(self) -> None:
        """Empty every row, and give back all the pages. The recorded steps stay valid."""
        for cache in self._caches.values():
            cache.reset()
        for release in filter(None, self._releases):
            release()

    def require_room(self, tokens: int, rows: int = 1) -> None:
        """Raise MemoryError unless the pages for so many more tokens are free."""
        if self.is_lazy:
            size = rows * bytes_of(state.used(tokens) for state in self._layers) // self.count
            what = f"the cache for {tokens:,} tokens"
            with agreement.all_or_none("room in the rows"):
                require_memory(what, size, self._model.device, lambda _: "use a shorter prompt")

    def _allocate(self, sparse: Sequence[Tensor]) -> None:
        """Replace the layers' tensors, which so far only have shapes."""
        device, small = self._model.device, set(map(id, sparse))
        dense = [t for state in self._layers for t in state.tensors() if id(t) not in small]
        specs = [[(t.shape, t.dtype) for t in tensors] for tensors in (dense, sparse)]
        if self.is_lazy:
            zeros, self._releases[0] = allocate_lazily(specs[0], huge=True)
            self._sparse, self._releases[1] = allocate_lazily(specs[1], huge=False)
        else:
            what = f"a cache for {self.count} rows of {self.max_length:,} tokens"
            require_memory(what, bytes_of(self._layers), device, lambda _: "use a shorter prompt")
            zeros = allocate(specs[0], device)
        real = dict(zip(map(id, [*dense, *sparse]), [*zeros, *self._sparse], strict=True))
        self._layers = [state.map(lambda tensor: real[id(tensor)]) for state in self._layers]

    def _cache_of(self, size: int) -> Cache:
        model = self._model
        if size not in self._caches and not self._is_shared:
            self._caches[size] = model.new_cache(size, self.max_length)
        elif size not in self._caches:
            cache = Cache(model.config, [], size, self.max_length, model.device, model.kv_dtype)
            cache._hold(tuple(state.map(itemgetter(slice(size))) for state in self._layers))
            cache._windows = sorted({w for state in self._layers for w in state._windows()})
            self._caches[size] = cache
        return self._caches[size]
