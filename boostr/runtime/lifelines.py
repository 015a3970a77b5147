"""Ends this process, with a message, when another rank of its run dies.

A collective cannot be trusted to notice that. NCCL waits for a dead peer until a timeout, or for
ever inside a CUDA graph, and an idle rank is in no collective at all. So each pair of ranks holds
an otherwise silent TCP connection, which the system closes however a process ends. A thread
watches them. There are no heartbeats, so a rank that is busy, idle or in a debugger is not dead.
"""

import ipaddress
import json
import os
import secrets
import selectors
import signal
import socket
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from boostr.errors import RankError

GRACE_SECONDS = 5.0  # for the program to report a failure and exit by itself
PATIENCE_SECONDS = 10.0  # for the other ranks to raise the error that one has raised
NOTICE_SECONDS = 20.0  # of waiting for the others to make a call, before a rank says so
_BUSY_SECONDS = 600.0  # more, for work that would otherwise be lost
_CONNECT_SECONDS = 120.0
_POLL_SECONDS = 0.5
# The system probes a silent connection, and gives up on a machine that is off after a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 9}


class Lifelines:
    """This rank's connections to all the others. Ranks are numbered as in the default group."""

    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        self.failure: str | None = None  # why the run is ending
        self.is_reported = False  # whether that is printed, here or on another rank
        self.on_failure: list[Callable[[RankError], object]] = []  # these must return at once
        self.on_stop: Callable[[], object] = _terminate  # for another rank's `ask_to_stop`
        self.passes: Counter[str] = Counter()  # of split models, by the name of their team
        self.busy = threading.RLock()  # while a thread holds it, a failure ends the process later
        self._rank, self._peers = rank, peers
        self._changed = threading.Condition()
        self._left: dict[int, dict[str, int]] = {}  # ranks that have exited, and their `passes`
        self._raised: defaultdict[tuple[int, str], deque[str]] = defaultdict(deque)
        self._is_closed = False
        threading.Thread(target=self._watch, name="boostr-lifelines", daemon=True).start()

    def fail(self, reason: str, *, quietly: bool = False, silently: bool = False) -> None:
        """End the run: tell the other ranks, and exit if the program has not done so in time.

        With `quietly` this rank does not print the reason, and with `silently` no rank does.
        """
        with self._changed:
            if self.failure is not None or self._is_closed:
                return
            self.failure, self.is_reported = reason, not quietly
            self._changed.notify_all()
        # Or else this rank's exit might get the blame.
        self._send([*self._peers], "failed", [reason, silently])
        if not (quietly or silently):
            _say(f"rank {self._rank} is ending, because {reason}")
        timer = threading.Timer(GRACE_SECONDS, self._exit)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread can start once Python is exiting
            timer.start()
        for callback in [*self.on_failure]:
            callback(RankError(reason))

    def await_failure(self, seconds: float) -> str | None:
        """Return why the run is ending, after giving the other ranks this long to end it."""
        with self._changed:
            return self._changed.wait_for(lambda: self.failure, seconds)

    def ask_to_stop(self, rank: int) -> None:
        """Pass a SIGTERM on to a rank that will bring the run to an orderly end."""
        self._send([rank], "stop", None)

    def lost(self, ranks: Sequence[int], error: Exception) -> RankError:
        """End the run after a collective among `ranks` has raised, and return who is to blame."""
        with self._changed:
            self._changed.wait_for(lambda: self.failure or self._gone(ranks), 2 * _POLL_SECONDS)
        self.fail(self._gone(ranks) or f"rank {self._rank} cannot reach the others: {error}")
        return RankError(self.failure or str(error))

    def compare_errors(self, team: str, ranks: Sequence[int], error: str) -> list[str] | None:
        """Return the errors that a team's other ranks raise as well. If one does not, end the run.

        Such a rank is probably in a collective, where it waits for this one.
        """
        others = [rank for rank in ranks if rank != self._rank]
        self._send(others, "raised", [team, error])

        def silent() -> list[int]:
            return [rank for rank in others if not self._raised[rank, team]]

        with self._changed:
            self._changed.wait_for(
                lambda: not silent() or self.failure or self._gone(silent()), PATIENCE_SECONDS
            )
            if not (missing := silent()):
                return [self._raised[rank, team].popleft() for rank in others]
        gone = self._gone(missing)
        self.fail(gone or f"rank {self._rank} raised {error}", quietly=not gone)
        return None

    def close(self) -> None:
        """Tell the others that this rank is leaving on purpose, and stop watching them."""
        self._send([*self._peers], "left", self.passes)
        self._is_closed = True  # only now, since the watcher then closes the lines
        for peer in self._peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_WR)

    def forget(self) -> None:
        """Close a forked child's copies, which would keep the lines open if its parent died."""
        self._is_closed = True
        for peer in self._peers.values():
            peer.close()

    def _exit(self) -> None:
        if not self.busy.acquire(blocking=False):
            self.busy.acquire(timeout=_BUSY_SECONDS)
            time.sleep(GRACE_SECONDS)
        exit_now()

    def _gone(self, ranks: Sequence[int]) -> str | None:
        gone = next((rank for rank in ranks if rank in self._left), None)
        return None if gone is None else f"rank {gone} has exited while the others still need it"

    def _send(self, ranks: Sequence[int], kind: str, content: object) -> None:
        line = json.dumps([kind, content]).encode() + b"\n"
        for rank in ranks:
            with suppress(OSError):  # the watcher reports a closed line
                self._peers[rank].sendall(line)

    def _watch(self) -> None:
        unread = dict.fromkeys(self._peers, b"")
        with selectors.DefaultSelector() as selector:
            for rank, peer in self._peers.items():
                selector.register(peer, selectors.EVENT_READ, rank)
            while not self._is_closed:
                for key, _ in selector.select(_POLL_SECONDS):
                    rank, data = key.data, b""
                    with suppress(OSError):
                        data = self._peers[rank].recv(1 << 16)
                    *lines, unread[rank] = (unread[rank] + data).split(b"\n")
                    for line in lines:
                        self._receive(rank, *json.loads(line))
                    if not data:
                        selector.unregister(key.fileobj)
                        if rank not in self._left:
                            self.fail(f"rank {rank} was killed, has crashed or cannot be reached")
                for rank, passes in self._left.items():
                    if any(self.passes[team] > count for team, count in passes.items()):
                        self.fail(str(self._gone([rank])))
        for peer in self._peers.values():
            peer.close()

    def _receive(self, rank: int, kind: str, content: Any) -> None:
        if kind == "failed":
            return self.fail(content[0], silently=content[1])
        if kind == "stop":
            self.on_stop()
            return
        with self._changed:
            if kind == "left":
                self._left[rank] = content
            else:
                self._raised[rank, content[0]].append(content[1])
            self._changed.notify_all()


def connect(rank: int, gather: Callable[[Any], list[Any]]) -> Lifelines:
    """Connect every pair of ranks. `gather` returns a value from each of them.

    A rank listens only until the later ranks have connected, and only on the loopback interface
    if they are all on one machine.
    """
    first = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, own = _address_towards(first)
    is_local = all(gather(ipaddress.ip_address(own).is_loopback))
    peers: dict[int, socket.socket] = {}
    with socket.create_server((own if is_local else "", 0), family=family, backlog=4096) as server:
        # The first machine's own name often resolves to loopback there, but not elsewhere.
        host = first if not is_local and ipaddress.ip_address(own).is_loopback else own
        places = gather((host, server.getsockname()[1], secrets.token_bytes(16)))
        deadline = time.monotonic() + _CONNECT_SECONDS
        try:
            for other, (host, port, password) in enumerate(places[:rank]):
                peers[other] = socket.create_connection((host, port), _CONNECT_SECONDS)
                peers[other].sendall(password + rank.to_bytes(4))
            while len(peers) < len(places) - 1:
                server.settimeout(max(deadline - time.monotonic(), _POLL_SECONDS))
                peer = server.accept()[0]
                if (caller := _caller(peer, places[rank][2])) is None:
                    peer.close()
                else:
                    peers[caller] = peer
        except OSError as error:
            raise RankError(
                f"rank {rank} cannot connect to the other ranks ({error}); their machines must "
                f"reach each other on any port, over the network that leads to {first}"
            ) from error
    for peer in peers.values():
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Lifelines(rank, peers)


@contextmanager
def awaiting(rank: int, topic: str) -> Iterator[None]:
    """Say what a long block is waiting for.

    It cannot be an error: a rank that is merely slow looks like one that waits in a barrier.
    """
    text = (
        f"rank {rank} has waited {NOTICE_SECONDS:.0f} s for the other ranks at {topic!r}, and goes "
        "on waiting. Every rank must make this call, so it must not stand under `if rank == 0:`"
    )
    timer = threading.Timer(NOTICE_SECONDS, _say, [text])
    timer.daemon = True
    with suppress(RuntimeError):  # no thread can start once Python is exiting
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _say(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(f"boostr: {text}\n")
        sys.stderr.flush()


def exit_now() -> NoReturn:
    """Exit with status 1, without waiting for a thread or a card that may never answer."""

    def flush() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()

    with suppress(RuntimeError):  # no thread can start once Python is exiting
        (thread := threading.Thread(target=flush, daemon=True)).start()  # a full pipe blocks
        thread.join(1)
    os._exit(1)


def _terminate() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """Return this machine's address on the route to `host`. Finding it sends nothing."""
    with suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return family, probe.getsockname()[0]
    return socket.AF_INET, "127.0.0.1"


def _caller(peer: socket.socket, password: bytes) -> int | None:
    """Return the rank that has connected, or None for a stranger."""
    peer.settimeout(PATIENCE_SECONDS)
    with suppress(OSError), peer.makefile("rb", buffering=0) as stream:
        hello = b""
        while len(hello) < len(password) + 4 and (byte := stream.read(1)):
            hello += byte
        if secrets.compare_digest(hello[:-4], password):
            return int.from_bytes(hello[-4:])
    return None
