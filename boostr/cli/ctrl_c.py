"""Makes Ctrl-C end a command within two seconds, with status 130 and no traceback.

The handler raises KeyboardInterrupt. Python cannot run it during a long native call, so a watchdog
thread ends the process if it is still alive at a deadline. Saves are atomic, so that is safe.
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
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from boostr.cli import terminal
from boostr.interrupts import handling

_STATUS = 130
_DEADLINE = 1.25  # seconds; the system may need the rest of the two to free the memory

before_exit: list[Callable[[], object]] = []  # these must return at once
_pressed = False
_slow_message: str | None = None  # None while the deadline applies


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Run a command under the handler and the watchdog, unless SIGINT is ignored or handled."""
    global _pressed, _slow_message
    _pressed, _slow_message = False, None
    with contextlib.ExitStack() as undo:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            reader, writer = socket.socketpair()
            undo.enter_context(writer).setblocking(False)
            threading.Thread(target=_watchdog, args=(reader,), daemon=True).start()
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            undo.enter_context(handling([signal.SIGINT], _on_sigint))
            undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = _on_unraisable
            # Exit handlers run in reverse order, so no library's handler gets a KeyboardInterrupt.
            undo.callback(atexit.register, signal.signal, signal.SIGINT, signal.SIG_DFL)
        try:
            yield
        except BaseException as error:
            if _pressed and _slow_message is None:  # even if a library has replaced the exception
                exit_now()
            if isinstance(error, KeyboardInterrupt):
                sys.exit(_STATUS)
            raise


def lift_deadline(slow_message: str = "") -> None:
    """Let the command take its time to stop. The message is shown when the deadline passes."""
    global _slow_message
    _slow_message = slow_message


def _on_sigint(number: int, frame: FrameType | None) -> None:
    global _pressed
    _pressed = True
    callers = traceback.walk_stack(frame) if frame else ()
    if not any(caller.f_code.co_name == "_find_and_load" for caller, _ in callers):
        raise KeyboardInterrupt
    _interrupt_again()  # an exception in the middle of importing torch can abort the process


def _on_unraisable(report: Any) -> None:
    if issubclass(report.exc_type, KeyboardInterrupt):  # a finaliser has swallowed it
        _interrupt_again()
    else:
        sys.__unraisablehook__(report)


def _interrupt_again() -> None:
    timer = threading.Timer(0.05, _thread.interrupt_main)
    timer.daemon = True
    timer.start()


def _watchdog(signals: socket.socket) -> None:
    explained = False
    with signals:
        while numbers := signals.recv(64):
            if signal.SIGINT in numbers:
                time.sleep(_DEADLINE)
                if _slow_message is None:
                    exit_now()
                if _slow_message and not explained:
                    terminal.note(_slow_message)
                    explained = True


def exit_now() -> NoReturn:
    """Exit without waiting for other threads, such as a download's. Output is already flushed."""
    for callback in before_exit:
        callback()
    if os.isatty(2):
        os.write(2, b"\x1b[?25h")  # show the cursor, which a progress bar hides
    os._exit(_STATUS)
