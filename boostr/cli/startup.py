"""Shortens the wait for a command's first token, most of which is spent importing torch."""

import contextlib
import ctypes
import gc
import mmap
import os
import threading
from collections.abc import Iterator

from boostr.runtime import host

_MOST_WARMED = 2 << 30  # bytes; where this helps at all, no more can be done during the imports
_STEP = 32 << 20


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Pause the garbage collector, whose passes over new modules and tokens would find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # this pair moves everything to the oldest generation, with no pass over it
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def warming_memory(model: str | None) -> Iterator[None]:
    """Have an idle core touch as much memory as the file `model` takes, and free it at the end.

    Many virtual machines return free huge pages to their host, and take a second a gigabyte to get
    them back. Linux reuses the pages that were freed last, so the weights then get these ones.
    """
    path = os.path.expanduser(model or "")
    size = min(os.path.getsize(path), _MOST_WARMED) if os.path.isfile(path) else 0
    # `free_memory` is None except on Linux, and no other system has the calls that follow it.
    if size < _STEP or 2 * size > (host.free_memory() or 0) or len(os.sched_getaffinity(0)) < 2:
        yield
        return
    done = threading.Event()
    (thread := threading.Thread(target=_touch, args=(size, done), daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _touch(size: int, done: threading.Event) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    with contextlib.suppress(OSError), mmap.mmap(-1, size, flags=flags) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for offset in range(0, size, _STEP):
            if not done.is_set():
                ctypes.memset(start + offset, 0, min(_STEP, size - offset))  # without the GIL
        done.wait()
