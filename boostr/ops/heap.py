"""Has glibc reuse the memory of activations, where it would return it or leave holes in it."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_LARGE = 512 << 10  # bytes
_MOST_UNMAPPED = 32 << 20  # bytes; left alone, glibc ends up with this, and trims at twice this
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h

_training = False


def begin_inference() -> None:
    """Freeing one mapped block raises both of glibc's thresholds to its size, up to 32 MiB."""
    torch.empty(16 << 20, dtype=torch.uint8, device="cpu")


def begin_training() -> None:
    """Keeps freed memory: faulting a step's activations in again would take a tenth of its time."""
    global _training
    if not _training:
        _training = True
        _set_trim_threshold(-1)


def end_training() -> None:
    """Returns that memory, and has glibc do so again from now on."""
    global _training
    if _training:
        _training = False
        _set_trim_threshold(2 * _MOST_UNMAPPED)
        if glibc := _glibc():
            glibc.malloc_trim(ctypes.c_size_t(0))


def is_training() -> bool:
    """From the first differentiable kernel, until a model is put in eval mode."""
    return _training


def _set_trim_threshold(size: int) -> None:
    """Setting one threshold stops both from adapting, so the other gets its adaptive maximum."""
    chosen = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    is_tuned = any(map(os.getenv, chosen)) or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "")
    if not is_tuned and (glibc := _glibc()):
        glibc.mallopt(_M_MMAP_THRESHOLD, _MOST_UNMAPPED)
        glibc.mallopt(_M_TRIM_THRESHOLD, size)


def activation(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor.

    torch asks for aligned memory, for which glibc looks for a block a little larger than the one
    that the last such tensor freed. A training step's heap then grows to twice what it uses.
    """
    size = math.prod(shape) * dtype.itemsize if _training else 0
    if size < _LARGE or torch.are_deterministic_algorithms_enabled():  # which fills new tensors
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.__array_interface__["data"][0] % _ALIGNMENT
    storage = torch.from_numpy(block[start : start + size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(tuple(shape))


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    process = ctypes.CDLL(None) if sys.platform == "linux" else None
    return process if hasattr(process, "gnu_get_libc_version") else None
