"""The two kinds of forward pass that generation makes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boostr.models import Cache, Decoder
from boostr.ops.watch import runs_as

# Tokens a pass. Long enough for full-speed matrix products, and it bounds the activations' memory.
_SLICE = 512
_FIRST_ROOM = 4096  # tokens after the prompt; a cache of our own grows if an answer needs more
_FORWARD = Decoder.forward


def room(prompt: int, budget: int) -> int:
    return prompt + min(budget, _FIRST_ROOM)


def with_room(cache: Cache, length: int) -> Cache:
    """`cache`, or a larger copy if a row of `length` tokens would not fit."""
    if length <= cache.max_length:
        return cache
    return cache.fork(max_length=max(length, 2 * cache.max_length))


@torch.no_grad()
def prefill(model: Decoder, tokens: Sequence[int], cache: Cache) -> Tensor:
    """Read a prompt into a cache of one row, and give the logits [1, V] that follow it."""
    ids = torch.tensor([tokens], device=cache.device)
    with cache._expecting([cache._lengths[0] + len(tokens)]):
        for part in ids.tensor_split(-(-len(tokens) // _SLICE), 1):
            logits: Tensor = model(part, cache=cache, logits_to_keep=1).logits
    return logits[:, -1]


@torch.no_grad()
def decode(model: Decoder, tokens: Sequence[int], cache: Cache, *, undisturbed: bool) -> Tensor:
    """Read one token into each row, and give the logits [B, V] that follow.

    `undisturbed` says that none of the caller's code has run since this cache's last step. Unless
    the pass itself runs some, the model is then as it was, and looking it over would cost a
    twentieth of a small model's step.
    """
    ids = torch.tensor([[token] for token in tokens], device=cache.device)
    cache.replay.trusted = undisturbed and runs_as(model, _FORWARD)
    try:
        logits: Tensor = model(ids, cache=cache).logits
    finally:
        cache.replay.trusted = False
    return logits[:, -1]
