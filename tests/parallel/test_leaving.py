"""A rank that leaves on purpose is not taken for a dead one."""

import socket
import time
from unittest import mock

from boostr.runtime import lifelines


def test_a_rank_says_that_it_leaves_before_its_lines_close(monkeypatch):
    monkeypatch.setattr(lifelines, "_POLL_SECONDS", 0.001)
    ours, theirs = socket.socketpair()
    lines = lifelines.Lifelines(0, {1: ours})

    def slowly(*args, send=lines._send):
        time.sleep(0.05)  # as on a busy machine, so that the watcher wakes first
        send(*args)

    with theirs, mock.patch.object(lines, "_send", slowly):
        lines.close()
        assert theirs.recv(100).startswith(b'["left"')
