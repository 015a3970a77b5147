"""Prefill: runs prompts through the model in chunks, alone or several in a pass."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor

from boostr.models import Cache, Decoder, Output
from boostr.models.layers import Rope
from boostr.models.overrides import may_pack
from boostr.models.state import bytes_of
from boostr.runtime import agreement
from boostr.runtime.memory import free_memory

# Tokens in a pass: enough for full-speed matrix products, while the activations stay small.
_CHUNK, _GPU_CHUNK = 512, 4096
_GROUP_BYTES, _GPU_GROUP_BYTES = 1 << 28, 1 << 31  # of cache, for a group of several rows


@dataclass(eq=False)
class Branch:
    """The tokens `tokens[start:stop]` to prefill. A row of `source` holds those before them."""

    tokens: Sequence[int]  # the whole sequence, since RoPE's scaling can depend on its length
    stop: int
    source: Cache | None = None
    row: int = 0

    @property
    def start(self) -> int:
        return 0 if self.source is None else self.source.length(self.row)

    @property
    def count(self) -> int:
        return self.stop - self.start


B = TypeVar("B", bound=Branch)


def chunk_size(device: torch.device) -> int:
    return _CHUNK if device.type == "cpu" else _GPU_CHUNK


def ropes_of(model: Decoder) -> list[Rope]:
    return [module for module in model.modules() if isinstance(module, Rope)]


def rope_regime(ropes: Sequence[Rope], tokens: Sequence[int]) -> tuple[int, ...]:
    """Return a key for RoPE's scaling. Sequences can share a cached prefix only if it is equal."""
    return tuple(rope.regime(len(tokens)) for rope in ropes)


def max_group_rows(model: Decoder, length: int) -> int:
    """Return how many rows of this length to prefill at once, leaving most memory free."""
    size = _GROUP_BYTES if model.device.type == "cpu" else _GPU_GROUP_BYTES
    if (free := free_memory(model.device)) is not None:
        size = min(size, free // 4)
    rows = size // max(bytes_of(model.cache_spec(1, length)), 1)
    return agreement.least(max(rows, 1), "the rows of a prefill")


def grouped(model: Decoder, branches: Sequence[B]) -> list[list[B]]:
    """Split branches into groups that each fit in one pass, with little padding."""
    if len(branches) < 2:
        return [[branch] for branch in branches]
    size = chunk_size(model.device)
    rows = max_group_rows(model, max(branch.stop for branch in branches))
    groups: list[list[B]] = []
    width = pads = 0
    max_pads = size // 8 if may_pack(model) else 0  # more would cost as much as another pass
    for branch in sorted(branches, key=lambda branch: -branch.count):
        pads += width - branch.count
        if not groups or len(groups[-1]) >= min(rows, size // width) or pads > max_pads:
            groups.append([])
            width, pads = branch.count, 0
        groups[-1].append(branch)
    return groups


def new_cache(model: Decoder, group: Sequence[Branch]) -> Cache:
    """Return a cache with a row for each branch, holding the tokens before it."""
    cache = model.new_cache(len(group), max(branch.stop for branch in group))
    for row, branch in enumerate(group):
        if branch.source is not None:
            cache.copy_row(row, branch.source, branch.row)
    return cache


def outputs(
    model: Decoder, group: Sequence[Branch], cache: Cache, *, logits: bool
) -> Iterator[Output]:
    """Prefill a group into its `new_cache`, and yield each chunk's output."""
    rows = [branch.tokens[branch.start : branch.stop] for branch in group]
    kept: int | Tensor = 1
    if not logits or max(map(len, rows)) == 1:  # as an index, or else one token would be recorded
        kept = torch.zeros(int(logits), dtype=torch.long, device=cache.device)
    return _chunks(model, rows, cache, [len(branch.tokens) for branch in group], kept, logits)


def last_logits(model: Decoder, group: Sequence[Branch], cache: Cache) -> Tensor:
    """Prefill a group into its `new_cache`, and return the logits [B, V] that follow."""
    return deque(outputs(model, group, cache, logits=True), 1)[0].logits[:, -1]


def extend(
    model: Decoder,
    tokens: Sequence[int],
    cache: Cache,
    *,
    upcoming: int = 0,
    observe: Callable[[Cache, Output], None] | None = None,
    last_only: bool = True,
) -> Tensor:
    """Prefill tokens into a cache of one row, and return the logits [1, V] that follow.

    RoPE is scaled for the length that the row will have after `upcoming` more tokens.
    `observe` is called after each chunk. It is sure of every hidden state only without `last_only`.
    """
    final = cache.length() + len(tokens) + upcoming
    for out in _chunks(model, [tokens], cache, [final], 1, last_only):
        if observe is not None:
            observe(cache, out)
    return out.logits[:, -1]


def one_pass(
    model: Decoder, tokens: Sequence[int], cache: Cache, final: int, *, last_only: bool
) -> Output:
    """Prefill a slice of a prompt of `final` tokens, in a one-row cache that will not decode."""
    ids = torch.tensor([tokens], device=cache.device)
    kept = 1 if len(tokens) > 1 else ids.new_zeros(1)  # or else one token would be recorded
    with cache.prefilling([final], last_only):
        return cast(Output, model(ids, None, cache=cache, logits_to_keep=kept))


@torch.no_grad()
def _chunks(
    model: Decoder,
    rows: Sequence[Sequence[int]],
    cache: Cache,
    final: Sequence[int],
    kept: int | Tensor,
    last_only: bool,
) -> Iterator[Output]:
    """Rows are padded on the left. `kept` is each chunk's `logits_to_keep`."""
    width, device = max(map(len, rows)), cache.device
    ids = torch.tensor([[-1] * (width - len(row)) + [*row] for row in rows], device=device)
    padded = any(len(row) < width for row in rows)
    with cache.prefilling(final, last_only):
        for chunk in ids.tensor_split(-(-width // chunk_size(device)), 1):
            mask = chunk >= 0 if padded else None
            yield model(chunk.clamp(min=0), mask, cache=cache, logits_to_keep=kept)
