"""Sequences that go on from a shared cache, read several at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from boostr.generation import passes
from boostr.models import Cache, Decoder, Output
from boostr.models.cache import bytes_of
from boostr.models.layers import Rope
from boostr.models.overrides import may_pack
from boostr.runtime.memory import free_memory

_GROUP_BYTES, _GPU_GROUP_BYTES = 1 << 28, 1 << 31  # of cache, for a group of several rows


@dataclass(eq=False)
class Branch:
    """`tokens[start:stop]`, where a row of `source` holds those before them."""

    tokens: Sequence[int]  # all of the sequence, since RoPE's scaling can go by its length
    stop: int
    source: Cache | None = None
    row: int = 0

    @property
    def start(self) -> int:
        return 0 if self.source is None else self.source._lengths[self.row]

    @property
    def count(self) -> int:
        return self.stop - self.start


B = TypeVar("B", bound=Branch)


def regimes(model: Decoder) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """A function of a sequence. Two can share the cache of a prefix only if it says the same."""
    ropes = [module for module in model.modules() if isinstance(module, Rope)]
    return lambda tokens: tuple(rope.regime(len(tokens)) for rope in ropes)


def most_rows(model: Decoder, length: int) -> int:
    """In one group. Beyond the first, they leave most of the free memory alone."""
    size = _GROUP_BYTES if model.device.type == "cpu" else _GPU_GROUP_BYTES
    if (free := free_memory(model.device)) is not None:
        size = min(size, free // 4)
    return max(size // max(bytes_of(model.cache_spec(1, length)), 1), 1)


def grouped(model: Decoder, branches: Sequence[B]) -> list[list[B]]:
    """Groups that each fill one pass at most, with less padding than another pass would cost."""
    if len(branches) < 2:
        return [[branch] for branch in branches]
    size = passes.slice_size(model.device)
    rows = most_rows(model, max(branch.stop for branch in branches))
    groups: list[list[B]] = []
    width = pads = 0
    most_pads = size // 8 if may_pack(model) else 0
    for branch in sorted(branches, key=lambda branch: -branch.count):
        pads += width - branch.count
        if not groups or len(groups[-1]) >= min(rows, size // width) or pads > most_pads:
            groups.append([])
            width, pads = branch.count, 0
        groups[-1].append(branch)
    return groups


def read(
    model: Decoder, group: Sequence[Branch], *, logits: bool = True
) -> tuple[Cache, Iterator[Output]]:
    """A new cache with a row for each branch, and the `passes.read` that will fill it."""
    cache = model.new_cache(len(group), max(branch.stop for branch in group))
    for row, branch in enumerate(group):
        if branch.source is not None:
            cache._put(row, branch.source, branch.row)
    rows = [branch.tokens[branch.start : branch.stop] for branch in group]
    lengths = [len(branch.tokens) for branch in group]
    return cache, passes.read(model, rows, cache, lengths, logits=logits)
