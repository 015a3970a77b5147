"""Starts servers on loopback, and sends them requests at as little cost in CPU time as it can."""

import asyncio
import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Reply:
    raw: bytes
    first_token: float  # seconds to the first event; for a whole response, to its end

    @property
    def status(self) -> int:
        return int(self.raw.split(maxsplit=2)[1])

    @property
    def objects(self) -> list[Any]:
        """The body's JSON object, or that of each event."""
        head, _, body = self.raw.partition(b"\r\n\r\n")
        if b"transfer-encoding: chunked" in head.lower():
            body = b"".join(_chunks(body))
        if b"text/event-stream" not in head:
            return [json.loads(body)]
        return [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]


def _chunks(body: bytes) -> Iterator[bytes]:
    at = 0
    while size := int(body[at : (start := body.index(b"\r\n", at) + 2)], 16):
        yield body[start : start + size]
        at = start + size + 2


async def post(port: int, path: str, body: Any, *, leave_after: float | None = None) -> Reply:
    """Send one request, and parse nothing until it is asked for. `leave_after` is in seconds."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    start, first, raw = time.perf_counter(), 0.0, bytearray()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head.encode() + data)
    with contextlib.closing(writer), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(leave_after):
            while piece := await reader.read(1 << 16):
                raw += piece
                if not first and b"data: {" in raw:
                    first = time.perf_counter() - start
    return Reply(bytes(raw), first or time.perf_counter() - start)


def by_clients(clients: int, ask: Callable[[Any], Awaitable[T]], items: Iterable[Any]) -> list[T]:
    """Ask about every item. Each client starts on the next one when it has its answer."""
    left, results = iter(items), list[T]()

    async def client() -> None:
        for item in left:
            results.append(await ask(item))

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    return results


def get(port: int, path: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}") as response:
        return str(response.read().decode())


def metrics(port: int) -> dict[str, float]:
    lines = (line.rpartition(" ") for line in get(port, "/metrics").splitlines())
    return {name: float(value) for name, _, value in lines if not name.startswith("#")}


@contextlib.contextmanager
def started(*command: object, quiet: bool = False) -> Iterator[int]:
    """Run a server's command with a free port added, and yield the port once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    output = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(words, stdout=output, stderr=output) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise subprocess.CalledProcessError(server.returncode, words)
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    try:
        return bool(get(port, "/health"))
    except OSError:
        return False
