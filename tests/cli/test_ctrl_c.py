import signal
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, os, pathlib, signal, sys, threading, time
from boostr.cli import ctrl_c

def press():
    signal.raise_signal(signal.SIGINT)

class Finaliser:
    def __del__(self):
        press()

def wait():
    while True:
        time.sleep(0.01)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
with ctrl_c.watched():
    try:
        exec(sys.argv[1])
    finally:
        print("unwound", flush=True)
"""
NATIVE = """
import _thread
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # so the call below does not return
def other():
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    time.sleep(0.3)
    press()
_thread.start_new_thread(other, ())
ctypes.CDLL(None).sleep(600)
"""
IMPORTING = """
pathlib.Path("fragile.py").write_text("import __main__; __main__.press(); print('imported')")
import fragile
wait()
"""
CONVERTED = """
try:
    press()
except KeyboardInterrupt:
    raise RuntimeError("from a library")
"""
SAVING = """
ctrl_c.lift_deadline("saving")
try:
    press()
finally:
    note, noted = ctrl_c.terminal.note, threading.Event()
    ctrl_c.terminal.note = lambda text: (note(text), noted.set())
    noted.wait()
"""


@pytest.mark.parametrize(
    ("code", "out", "err"),
    [
        (NATIVE, "", ""),
        (IMPORTING, "imported\nunwound\n", ""),
        ("Finaliser(); wait()", "unwound\n", ""),
        (CONVERTED, "unwound\n", ""),
        (SAVING, "unwound\n", "saving\n"),
    ],
    ids=["native code", "an import", "a finaliser", "a library's own error", "a slow save"],
)
def test_ctrl_c_exits_with_130_and_no_traceback_during(tmp_path, code, out, err):
    command = [sys.executable, "-c", PROGRAM, code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (128 + signal.SIGINT, out, err)
