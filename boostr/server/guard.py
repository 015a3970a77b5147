"""Decides who may ask, and reads a body within its limits."""

import asyncio
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from boostr.server import limits
from boostr.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")


@dataclass(frozen=True)
class Access:
    """`hosts` are the names allowed besides loopback's, or None for any name."""

    api_key: str | None = None
    hosts: Collection[str] | None = ()
    origins: Collection[str] = ()


class Guard:
    """Middleware that refuses a request by its headers, before any of its body is read.

    Any web page can send requests to loopback. The browser then names the page in `Origin`, or,
    if the page has pointed its own domain at 127.0.0.1, in `Host`.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        access, host = self._access, headers.get("host", "").lower()
        name = found[1] or found[2] if (found := _HOST.fullmatch(host)) else ""
        if access.hosts is not None and name not in access.hosts and not is_loopback(name):
            return ApiError(403, f"the host {host!r:.80} is not allowed; see --allow-host")
        for origin in headers.getlist("origin"):
            if origin not in access.origins and origin.lower() != f"http://{host}":
                return ApiError(
                    403, f"the origin {origin!r:.80} is not allowed; see --allow-origin"
                )
        if access.api_key is None or path == "/health" or _has_key(headers, access.api_key):
            return None
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")
    # Digests are compared, so that the time taken says nothing of the key's length either.
    wanted, *digests = (hashlib.sha256(text.encode()).digest() for text in (key, *offered))
    return any(hmac.compare_digest(wanted, digest) for digest in digests)


async def read_body(request: Request) -> bytearray:
    """Return the body, or raise ApiError as soon as it is known to be too large or too slow."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "a compressed body is not accepted; send plain JSON")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise _too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise _too_large()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive in {limits.STALL_SECONDS} seconds") from None
    return body


def _too_large() -> ApiError:
    return ApiError(413, f"the body is over the limit of {limits.BODY_BYTES:,} bytes")
