"""Keeps a model's last short-lived cache, and with it the step that was captured on a GPU.

Capturing takes as long as dozens of steps, so every answer should not pay for it. Taking the cache
removes it, so threads never share one. It dies with the model.
"""

from weakref import WeakKeyDictionary

import torch
from torch import nn

from boostr.models.cache import Cache, bytes_of

_MOST_BYTES = 1 << 30
_spares: WeakKeyDictionary[nn.Module, tuple[Cache, object]] = WeakKeyDictionary()


def keep(model: nn.Module, cache: Cache) -> None:
    """Nobody else may hold the cache."""
    if cache.replay.asynchronous and bytes_of(cache.layers) <= _MOST_BYTES:
        _spares[model] = cache, _stream(cache.device)


def take(model: nn.Module, max_length: int) -> Cache | None:
    """Emptied, if there is one that `new_cache` might have made, and so gives the same bits."""
    cache, stream = _spares.pop(model, (None, None))
    if cache is None or cache.max_length != max_length or stream != _stream(cache.device):
        return None
    if cache.replay.outdated():
        return None
    torch._foreach_zero_([tensor for state in cache.layers for tensor in state.tensors()])
    cache._lengths, cache._ids = [0] * len(cache._lengths), []
    return cache


def drop(model: nn.Module) -> None:
    """For a model whose weights are being replaced, since the step keeps the old ones alive."""
    _spares.pop(model, None)


def _stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
