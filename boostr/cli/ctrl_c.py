"""Makes Ctrl-C end a command within two seconds, and quietly.

A KeyboardInterrupt alone does not. It waits for a native call to return, a finaliser swallows it
with a traceback, and in the middle of importing torch it can abort the process.
"""

import _thread
import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

STATUS = 130
_DEADLINE, _TICK = 1.25, 0.05  # seconds; the rest of the two is for the system to free the memory


class _Watch:
    def __init__(self) -> None:
        self.pressed = False
        self.owed = False  # a KeyboardInterrupt could not be raised, or was swallowed
        self.excuse: str | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.pressed = True
        callers = traceback.walk_stack(frame) if frame else ()
        self.owed = any(caller.f_code.co_name == "_find_and_load" for caller, _ in callers)
        if not self.owed:
            raise KeyboardInterrupt

    def on_unraisable(self, report: Any) -> None:
        if issubclass(report.exc_type, KeyboardInterrupt):
            self.owed = True
        else:
            sys.__unraisablehook__(report)

    def patrol(self, signals: socket.socket) -> None:
        """In a thread, which hears of a signal even while the main one is in native code."""
        with signals:
            while numbers := signals.recv(64):
                if signal.SIGINT in numbers:
                    self._see_through()

    def _see_through(self) -> None:
        deadline = time.monotonic() + _DEADLINE
        while time.monotonic() < deadline:
            time.sleep(_TICK)
            if self.owed:
                self.owed = False
                _thread.interrupt_main()
        if self.excuse is None:
            _leave()
        if self.excuse:
            with contextlib.suppress(OSError):
                os.write(2, f"{self.excuse}\n".encode())
            self.excuse = ""


_watch = _Watch()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """The block gets a moment to unwind. Saves are atomic, so it may be cut off after that."""
    global _watch
    watch = _watch = _Watch()
    with contextlib.ExitStack() as undo:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _install(watch, undo)
        try:
            yield
        except BaseException as error:
            # A library may have turned the interrupt into an error of its own.
            if watch.pressed and watch.excuse is None:
                _leave()
            if isinstance(error, KeyboardInterrupt):
                sys.exit(STATUS)
            raise


def lift_deadline(excuse: str = "") -> None:
    """For a command that now has work to lose. `excuse` is shown if it is slow to stop."""
    if _watch.excuse is None:
        _watch.excuse = excuse


def _install(watch: _Watch, undo: contextlib.ExitStack) -> None:
    reader, writer = socket.socketpair()
    undo.enter_context(writer).setblocking(False)
    threading.Thread(target=watch.patrol, args=(reader,), daemon=True).start()
    undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
    undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, watch.on_signal))
    undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
    sys.unraisablehook = watch.on_unraisable
    # The last to be registered runs first, so no library's exit handler gets a KeyboardInterrupt.
    undo.callback(atexit.register, signal.signal, signal.SIGINT, signal.SIG_DFL)


def _leave() -> NoReturn:
    """Without waiting for other threads, such as a download's. All output is flushed as it goes."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h")  # a progress bar hides the cursor
    os._exit(STATUS)
