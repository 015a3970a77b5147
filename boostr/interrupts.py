"""Ctrl-C and the signals that end a process, around work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# From a scheduler or a container, and from a terminal that closes.
ENDING_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold a first Ctrl-C, or an ending signal that Python handles, until the block ends."""
    with ExitStack() as stack:
        for which in signal.SIGINT, *ENDING_SIGNALS:
            stack.enter_context(_deferred(which))
        yield


@contextmanager
def ending_as_on_ctrl_c(*, then_die: bool) -> Iterator[None]:
    """A signal that would kill the process raises KeyboardInterrupt in the block instead.

    With `then_die`, it kills the process once the block has unwound. One that the program handles
    or ignores, as nohup does SIGHUP, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a closing terminal sends several, which must not cut a save short
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    taken = [s for s in ENDING_SIGNALS if in_main and signal.getsignal(s) == signal.SIG_DFL]
    try:
        for which in taken:
            signal.signal(which, interrupt)
        yield
    finally:
        for which in taken:
            signal.signal(which, signal.SIG_DFL)
        if received and then_die:
            signal.raise_signal(received[0])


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
