"""One request to generate, from its body to the end of its answer or the client's leaving."""

import asyncio
from time import monotonic

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from boostr.server import limits
from boostr.server.errors import CLIENT_LEFT, as_api_error
from boostr.server.guard import read_body
from boostr.server.metrics import Metrics
from boostr.server.service import Progress, Service
from boostr.server.translation import Translation
from boostr.server.wire import KEEP_ALIVE, as_json

_DELTAS_AT_ONCE = 16  # so that a slow reader's backlog does not hold up the others' streams
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange:
    """The ASGI application of one API's route."""

    def __init__(self, api: type[Translation], service: Service, metrics: Metrics) -> None:
        self._api, self._service, self._metrics = api, service, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, status = monotonic(), CLIENT_LEFT
        try:
            body = await read_body(Request(scope, receive))
            # After the body, the only message that can come says that the client has left.
            leaving = asyncio.ensure_future(receive())
            answering = asyncio.create_task(self._answer(body, arrival, scope, receive, send))
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                status = await answering
            except asyncio.CancelledError:
                if not leaving.done():
                    raise
            finally:
                leaving.cancel()
        except Exception as error:
            status = (response := as_api_error(error).response(scope)).status_code
            await response(scope, receive, send)
        self._metrics.requests.labels(scope["path"], status).inc()
        self._metrics.duration.observe(monotonic() - arrival)

    async def _answer(
        self, body: bytearray, arrival: float, scope: Scope, receive: Receive, send: Send
    ) -> int:
        """Send the answer, and return its status. An exception means that nothing was sent."""
        request = await self._service.start(self._api, body)
        with (progress := Progress(request, self._service.streaming)).watching():
            if request.streams:
                return await self._stream(request, progress, arrival, send)
            async for _ in progress.deltas():
                pass
        # Decoding a long answer and its log-probabilities would hold up the others' streams.
        text = await asyncio.to_thread(lambda: as_json(request.whole(progress.answers())))
        await Response(text, media_type="application/json")(scope, receive, send)
        return 200

    async def _stream(
        self, request: Translation, progress: Progress, arrival: float, send: Send
    ) -> int:
        is_first, written_at = True, monotonic()

        async def write(text: str, *, more: bool = True) -> None:
            nonlocal written_at
            # Deltas can come for minutes and give no event, as while a tool call is being written.
            if text or monotonic() - written_at >= limits.QUIET_SECONDS:
                body, written_at = (text or KEEP_ALIVE).encode(), monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for deltas in progress.deltas():
                if deltas is None:
                    await write(KEEP_ALIVE)
                    continue
                if is_first:
                    self._metrics.first_token.observe(monotonic() - arrival)
                    is_first = False
                for at in range(0, len(deltas), _DELTAS_AT_ONCE):
                    if at:
                        await asyncio.sleep(0)
                    some = deltas[at : at + _DELTAS_AT_ONCE]
                    await write("".join(text for delta in some for text in request.events(delta)))
            ending, status = "".join(request.last_events(progress.answers())), 200
        except Exception as error:
            failure = as_api_error(error)
            ending, status = request.error_event(failure), failure.status
        await write(ending, more=False)
        return status
