"""The two kinds of forward pass that generation makes."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from boostr.models import Cache, Decoder, Output, spare
from boostr.models.overrides import runs_as

# Tokens a pass. Long enough for full-speed matrix products, and it bounds the activations' memory.
_SLICE, _GPU_SLICE = 512, 4096
_GPU_ROOM = 256  # a cache's room on a GPU is a multiple of this, so that later answers can reuse it
_FIRST_ROOM = 4096  # tokens after the prompt; a cache of our own grows if an answer needs more
_FORWARD = Decoder.forward


def slice_size(device: torch.device) -> int:
    return _SLICE if device.type == "cpu" else _GPU_SLICE


def room(prompt: int, budget: int) -> int:
    return prompt + min(budget, _FIRST_ROOM)


def unobserved(model: Decoder) -> bool:
    """Whether no hook or override on the model itself sees its passes, and their cache."""
    return runs_as(model, _FORWARD)


def prefill_own(model: Decoder, tokens: Sequence[int], length: int) -> tuple[Cache, Tensor]:
    """`prefill` into a cache with room for `length` tokens, which is for `release` at the end."""
    length += 0 if model.device.type == "cpu" else -length % _GPU_ROOM
    reused = spare.take(model, length) if unobserved(model) else None
    cache = reused or model.new_cache(1, length)
    cache.replay.trusted = reused is not None  # taking it has just looked the model over
    logits = prefill(model, tokens, cache)
    cache.replay.trusted = False
    return cache, logits


def release(model: Decoder, cache: Cache) -> None:
    if unobserved(model):
        spare.keep(model, cache)


def with_room(cache: Cache, length: int) -> Cache:
    """`cache`, or a larger copy if a row of `length` tokens would not fit."""
    if length <= cache.max_length:
        return cache
    return cache.fork(max_length=max(length, 2 * cache.max_length))


def goes_stale(model: Decoder, cache: Cache, row: int, new: int) -> bool:
    """Whether so many more tokens take a row past the length up to which its keys are right."""
    limit, held = model.config.rope_switch_length, cache._lengths[row]
    return limit is not None and 0 < held <= limit < held + new


def refresh(model: Decoder, cache: Cache, row: int, tokens: Sequence[int], new: int) -> None:
    """Before that, read the row again. `tokens` start with those in it."""
    own = model.new_cache(1, held := cache._lengths[row])
    prefill(model, tokens[:held], own, more=new)
    cache._put(row, own)


@torch.no_grad()
def prefill(model: Decoder, tokens: Sequence[int], cache: Cache, *, more: int = 0) -> Tensor:
    """Read a prompt into a cache of one row, and give the logits [1, V] that follow it.

    RoPE's scaling goes by the length that the row will have with `more` tokens after these.
    """
    return last_logits(read(model, [tokens], cache, [cache._lengths[0] + len(tokens) + more]))


def last_logits(outputs: Iterator[Output]) -> Tensor:
    """[B, V], at the end of a `read`."""
    return deque(outputs, 1)[0].logits[:, -1]


@torch.no_grad()
def read(
    model: Decoder,
    rows: Sequence[Sequence[int]],
    cache: Cache,
    lengths: Sequence[int],
    *,
    logits: bool = True,
) -> Iterator[Output]:
    """Read tokens into each row of a cache, padded on the left, and give each slice's output.

    RoPE's scaling goes by `lengths`. Only last positions have logits, and only if asked.
    """
    width, device = max(map(len, rows)), cache.device
    ids = torch.tensor([[-1] * (width - len(row)) + [*row] for row in rows], device=device)
    padded = any(len(row) < width for row in rows)
    kept = 1 if logits else ids.new_empty(0)
    with cache._expecting(lengths):
        for part in ids.tensor_split(-(-width // slice_size(device)), 1):
            mask = part >= 0 if padded else None
            yield model(part.clamp(min=0), mask, cache=cache, logits_to_keep=kept)


@torch.no_grad()
def decode(
    model: Decoder, tokens: Sequence[int] | Tensor, cache: Cache, *, undisturbed: bool
) -> Tensor:
    """Read one token into each row, and give the logits [B, V] that follow.

    `undisturbed` says that none of the caller's code has run since this cache's last step. Unless
    the pass itself runs some, the model is then as it was, and looking it over would cost a
    twentieth of a small model's step.
    """
    ids = torch.as_tensor(tokens, device=cache.device).view(-1, 1)
    cache.replay.trusted = undisturbed and unobserved(model)
    try:
        logits: Tensor = model(ids, cache=cache).logits
    finally:
        cache.replay.trusted = False
    return logits[:, -1]
