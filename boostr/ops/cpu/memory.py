"""Memory for CPU tensors: huge pages for large ones, and glibc's heap tuned for activations.

Left alone, glibc returns freed activations to the system, or leaves holes between them.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Specs = Sequence[tuple[Sequence[int], torch.dtype]]  # a shape and a dtype for each tensor

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_LARGE = 512 << 10  # bytes
_MMAP_THRESHOLD = 32 << 20  # bytes; glibc's adaptive maximum. It trims its heap at twice this
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h

HAS_LAZY_PAGES = sys.platform == "linux"  # untouched pages take no memory; released ones are zero
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on

_training = False


def zeros(
    specs: Specs, *, huge: bool = True, reserves: bool = True
) -> tuple[list[Tensor], Callable[..., None] | None]:
    """Return zero tensors that lie side by side in one mapping, in huge pages where allowed.

    Decoding reads every weight once per token, and with 4 KiB pages it stalls on TLB misses. Most
    weights are smaller than a huge page, so they have to share pages. Each tensor still has its own
    storage, and releases its pages when that is freed. A function that may come with them
    releases all the pages while the tensors live, or those of the contiguous view that it is given.
    Call it only when they are all zeros again.

    Without `reserves`, which needs `HAS_LAZY_PAGES`, they may be larger than the machine's memory.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    total = sum(_round_up(size, _CACHE_LINE) for size in sizes)
    if not hasattr(mmap, "MAP_ANONYMOUS") or total < _HUGE_PAGE // 8:
        return [torch.zeros(tuple(size), dtype=dtype, device="cpu") for size, dtype in specs], None
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0 if reserves else _MAP_NORESERVE)
    try:
        mapping = mmap.mmap(-1, total + _HUGE_PAGE, flags=flags)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {total / 1e9:.1f} GB of memory") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
    offset = -address % _HUGE_PAGE
    tensors = []
    for (shape, dtype), size in zip(specs, sizes, strict=True):
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if size:
            window = memoryview(mapping)[offset : offset + size]
            weakref.finalize(window, _release, mapping, offset, offset + size).atexit = False
            tensor.set_(torch.frombuffer(window, dtype=dtype).untyped_storage())
        tensors.append(tensor.resize_(tuple(shape)))
        offset += _round_up(size, _CACHE_LINE)

    def release(view: Tensor | None = None) -> None:
        start = 0 if view is None else view.data_ptr() - address
        _release(mapping, start, len(mapping) if view is None else start + view.nbytes)

    return tensors, release


def _release(mapping: mmap.mmap, start: int, end: int) -> None:
    start, end = _round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
    if start < end:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def begin_inference() -> None:
    """Make glibc reuse blocks of up to 16 MiB: freeing a mapped block raises its thresholds."""
    torch.empty(16 << 20, dtype=torch.uint8, device="cpu")


def begin_training() -> None:
    """Make glibc keep freed memory. Page faults would otherwise take a tenth of each step."""
    global _training
    if not _training:
        _training = True
        _set_trim_threshold(-1)


def end_training() -> None:
    """Return the memory that training kept to the system, and let glibc trim its heap again."""
    global _training
    if _training:
        _training = False
        _set_trim_threshold(2 * _MMAP_THRESHOLD)
        if glibc := _glibc():
            glibc.malloc_trim(ctypes.c_size_t(0))


def is_training() -> bool:
    """Return whether a differentiable kernel has run since a model was last put in eval mode."""
    return _training


def _set_trim_threshold(size: int) -> None:
    """Set glibc's trim threshold, unless the user has tuned malloc."""
    chosen = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    is_tuned = any(map(os.getenv, chosen)) or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "")
    if not is_tuned and (glibc := _glibc()):
        glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)  # setting either stops both adapting
        glibc.mallopt(_M_TRIM_THRESHOLD, size)


def activation(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised CPU tensor for a kernel's output.

    During training, large ones are allocated through numpy and aligned here. torch asks glibc for
    aligned memory, which never fits in the block that the last such tensor freed, so the heap would
    grow to twice what a step uses.
    """
    size = math.prod(shape) * dtype.itemsize if _training else 0
    if size < _LARGE or torch.are_deterministic_algorithms_enabled():  # which fills new tensors
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.__array_interface__["data"][0] % _CACHE_LINE
    count = size // dtype.itemsize
    return torch.frombuffer(block.data, dtype=dtype, count=count, offset=start).resize_(
        tuple(shape)
    )


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    process = ctypes.CDLL(None) if sys.platform == "linux" else None
    return process if hasattr(process, "gnu_get_libc_version") else None
