"""Ctrl-C, around work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold a first Ctrl-C, or a SIGTERM that Python handles, until the block ends."""
    with _deferred(signal.SIGINT), _deferred(signal.SIGTERM):
        yield


@contextmanager
def _deferred(which: signal.Signals) -> Iterator[None]:
    handler = signal.getsignal(which)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            handler(number, held.pop())
        else:
            held.append(frame)

    signal.signal(which, hold)
    try:
        yield
    finally:
        signal.signal(which, handler)
        if held:
            handler(which, held.pop())
