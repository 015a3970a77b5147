"""The socket, and uvicorn on it."""

import asyncio
import logging
import signal
import socket
from collections.abc import Collection
from typing import Self

import uvicorn

from boostr.interrupts import handling
from boostr.server import limits
from boostr.server.app import create_app
from boostr.server.guard import Access, is_loopback
from boostr.server.service import Service

_LAST_READ_SECONDS = 5  # how long a stopping server waits for readers once the answers have ended


class Listener:
    """Takes its port at once, so that a bad address fails before a model is loaded."""

    def __init__(
        self,
        host: str,
        port: int,
        *,
        api_key: str | None = None,
        hosts: Collection[str] = (),
        origins: Collection[str] = (),
    ) -> None:
        if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
            raise ValueError("the API key must be ASCII text, without spaces and not empty")
        if "*" in origins:
            raise ValueError("--allow-origin takes one origin, such as http://localhost:3000")
        try:
            found = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )
        except socket.gaierror as error:
            raise ValueError(f"cannot find the address {host!r}: {error.strerror}") from None
        family, kind, protocol, _, address = min(found, key=lambda f: f[0] != socket.AF_INET)
        is_local = is_loopback(str(address[0]))
        if not is_local and api_key is None:
            raise ValueError(
                f"other machines can reach {host}, so it needs an API key; set BOOSTR_API_KEY"
            )
        # Elsewhere the machine has names that cannot be known here, and the key protects it.
        names = [name.lower() for name in (host, *hosts)] if is_local or hosts else None
        self._access = Access(api_key, names, origins)
        self._server: _Server | None = None
        self._socket = socket.socket(family, kind, protocol)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # drops a reader that has stalled
            self._socket.setsockopt(protocol, option, limits.STALL_SECONDS * 1000)
        try:
            self._socket.bind(address)
        except OSError as error:
            self._socket.close()
            raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def open(self, service: Service) -> None:
        """Start to accept connections. They wait for `run`."""
        logging.getLogger("uvicorn.access").disabled = True  # a URL is a client's text too
        config = uvicorn.Config(
            create_app(service, self._access),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.STALL_SECONDS,
        )
        self._server = _Server(config, service)
        self._socket.listen(config.backlog)

    def run(self) -> None:
        """Serve until SIGTERM or `stop`, and then until the accepted requests are answered."""
        assert self._server is not None
        with handling([signal.SIGTERM], lambda *_: self.stop()):  # uvicorn raises it again
            self._server.run([self._socket])

    def stop(self) -> None:
        assert self._server is not None
        self._server.should_exit = True


class _Server(uvicorn.Server):
    """Waits as long as answers run, but not for a client that has stopped reading or sending."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled(self) -> None:
        idle = 0.0
        while idle < _LAST_READ_SECONDS:
            await asyncio.sleep(0.1)
            idle = 0.0 if self._service.load else idle + 0.1
        for connection in [*self.server_state.connections]:
            connection.transport.abort()
