"""Turns an exception into an HTTP status, and into the error body of either API."""

import logging
import re
import traceback
from concurrent.futures import CancelledError
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from boostr.errors import CheckpointError, RankError
from boostr.generation import QueueFull
from boostr.server.wire import as_json

CLIENT_LEFT = 499  # nginx's status for it; only the metrics see it

_log = logging.getLogger("boostr")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# The library's errors end with such advice, but a client has no way to follow it.
_PYTHON_ADVICE = re.compile(r"(, or as chat_template|\. Pass the tools) in template_args.*")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    """An error for the client. `code` and `param` are OpenAI's: a keyword, and a field's name."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, scope: Scope) -> Response:
        body = self.for_anthropic() if is_anthropic(scope) else self.for_openai()
        return Response(as_json(body), self.status, _HEADERS.get(self.status), "application/json")


def is_anthropic(scope: Scope) -> bool:
    """Return whether the request is for Anthropic's API. Both APIs have `/v1/models`."""
    has_version = any(name == b"anthropic-version" for name, _ in scope["headers"])
    return has_version or scope["path"].startswith("/v1/messages")


def too_long(detail: str) -> ApiError:
    # Agents shorten their history when they see this code, or these first words.
    return ApiError(400, f"prompt is too long: {detail}", code="context_length_exceeded")


def busy() -> ApiError:
    return ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")


def as_api_error(error: Exception) -> ApiError:
    """Classify an exception, and log it if it is not the request's fault."""
    match error:
        case ApiError():
            return error
        case ClientDisconnect():
            return ApiError(CLIENT_LEFT, "the client has left")
        case QueueFull():
            return busy()
        case ValueError() if "leaves no room for an answer" in str(error):
            return too_long(str(error))
        case ValueError() | TypeError() | CheckpointError():
            return ApiError(400, _PYTHON_ADVICE.sub("", str(error)))
        case RecursionError():
            return ApiError(400, "the request is nested too deeply")
        case MemoryError():
            return ApiError(503, "the server does not have enough memory for this request")
        case CancelledError() | RankError():
            return ApiError(503, "the server is stopping")
    # An exception's message may quote the prompt, so only its class and its place are logged.
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed with %s\n%s", name, frames)
    return ApiError(500, f"the server failed with {name}")
