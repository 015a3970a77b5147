"""Keeps Ctrl-C, SIGTERM and SIGHUP from leaving work half done."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# A scheduler or a container sends SIGTERM, and a closing terminal SIGHUP, which Windows lacks.
_TERMINATING = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def handling(
    signals: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """Install `handler` for the block. Outside the main thread, this does nothing."""
    with ExitStack() as undo:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def interrupt_deferred() -> Iterator[set[int]]:
    """Delay the Python handlers of these signals until the block ends, unless one comes twice.

    It yields the set to which each delayed signal is added.
    """
    handlers = {
        int(s): h for s in (signal.SIGINT, *_TERMINATING) if callable(h := signal.getsignal(s))
    }
    held: set[int] = set()

    def hold(number: int, frame: FrameType | None) -> None:
        if number in held:
            held.remove(number)
            handlers[number](number, frame)
        else:
            held.add(number)

    try:
        with handling(handlers, hold):
            yield held
    finally:
        with ExitStack() as deliver:  # which calls every handler, even if one of them raises
            for number in held:
                deliver.callback(handlers[number], number, None)


@contextmanager
def ending_as_on_ctrl_c(*, then_die: bool) -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on SIGTERM or SIGHUP.

    With `then_die`, the signal kills the process once the block has unwound. A signal that the
    program already handles or ignores, as nohup ignores SIGHUP, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a closing terminal sends several, which must not cut a save short
            raise KeyboardInterrupt

    unhandled = [s for s in _TERMINATING if signal.getsignal(s) == signal.SIG_DFL]
    try:
        with handling(unhandled, interrupt):
            yield
    finally:
        if received and then_die:
            signal.raise_signal(received[0])
