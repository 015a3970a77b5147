"""The one path from every API to the engine, and back."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

from boostr.data.encoding import clipped
from boostr.errors import CheckpointError
from boostr.generation import Completion, Delta, Engine, Handle
from boostr.generation.options import resolve
from boostr.generation.prompts import encode
from boostr.models import Decoder
from boostr.server import errors, limits
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.translation import Translation
from boostr.server.wire import Json

T = TypeVar("T")

_LARGE_BODY = 64 << 10  # bytes
# Each write takes a core from the engine, whose other threads then wait. So a stream's tokens are
# gathered for some seconds: at least, for each open stream, and at most.
_LEAST_GATHERING, _GATHERING_BY_STREAM, _MOST_GATHERING = 0.025, 0.006, 0.1


class Service:
    """An engine, and the names that a request may give as its `model`."""

    def __init__(
        self,
        model: Decoder,
        names: Sequence[str],
        *,
        adapters: Mapping[str, str] | None = None,
        max_rows: int = 16,
        max_queue: int = 256,
        cache_bytes: int | None = None,
        speculate: bool | Decoder | None = None,
        parse_special: bool = False,
    ) -> None:
        if clash := set(names).intersection(adapters or ()):
            raise ValueError(f"the adapter {clash.pop()!r} has the model's own name")
        self.model, self._speculate, self._parse_special = model, speculate, parse_special
        self._adapters = dict.fromkeys(names) | {name: name for name in adapters or ()}
        self.names, self._capacity = [*self._adapters], max_rows + max_queue
        _ = model.tokenizer, resolve(model, {"speculate": speculate})  # fail now, if at all
        # The first grammar indexes the vocabulary, which would stop every stream for a second.
        with suppress(CheckpointError, ValueError):
            resolve(model, {"json_schema": {"type": "object"}})
        self.engine = Engine(
            model,
            max_rows=max_rows,
            max_queue=max_queue,
            cache_bytes=cache_bytes,
            adapters=adapters or None,
        )
        # Requests are parsed and tokenised off the event loop. Large ones have a thread of their
        # own, so that they neither hold up the small ones nor take every core.
        self._small = ThreadPoolExecutor(4, "boostr-request")
        self._large = ThreadPoolExecutor(1, "boostr-large-request")
        self.streaming: set[Progress] = set()
        self._preparing: set[Future[Any]] = set()

    @property
    def load(self) -> int:
        """How many answers are being prepared, waiting or running."""
        stats = self.engine.stats()
        preparing = sum(not future.done() for future in self._preparing.copy())
        return preparing + stats["waiting"] + stats["running"]

    def check_name(self, name: str) -> None:
        if name not in self._adapters:
            message = f"the model {name!r:.80} is not served; choose from {', '.join(self.names)}"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def start(self, api: type[Translation], body: bytearray) -> Translation:
        """Read a request and submit its prompts. If no one awaits them, they are cancelled."""
        return await self._off_the_loop(self._start, api, body)

    async def count_tokens(self, api: type[Translation], body: bytearray) -> int:
        return await self._off_the_loop(self._count_tokens, api, body)

    def close(self) -> None:
        for pool in self._small, self._large:
            pool.shutdown(cancel_futures=True)
        self.engine.close(cancel=True)

    async def _off_the_loop(
        self, work: Callable[..., T], api: type[Translation], body: bytearray
    ) -> T:
        if self.load >= self._capacity:
            raise errors.busy()
        future = (self._large if len(body) > _LARGE_BODY else self._small).submit(work, api, body)
        self._preparing.add(future)
        future.add_done_callback(self._preparing.discard)
        return await asyncio.wrap_future(future)

    def _read(self, api: type[Translation], body: bytearray) -> Translation:
        fields = Fields.parse(body)
        self.check_name(name := fields.take("model", str, self.names[0]))
        request = api(fields, name, self.model, self._parse_special)
        most = min(limits.ANSWERS, self._capacity)
        if len(request.prompts) * request.options.get("n", 1) > most:
            cause = ", the server's --max-rows plus --max-queue" * (most < limits.ANSWERS)
            message = f"n times the number of prompts must be at most {most}{cause}"
            raise ApiError(400, message, param="n")
        for option, length in limits.OPTION_LENGTHS.items():
            if len(json.dumps(request.options.get(option), ensure_ascii=False)) > length:
                raise ApiError(400, f"{option} is over the limit of {length:,} characters")
        return request

    def _count_tokens(self, api: type[Translation], body: bytearray) -> int:
        request = self._read(api, body)
        return len(encode(self.model, request.prompts[0], resolve(self.model, request.options)))

    def _start(self, api: type[Translation], body: bytearray) -> Translation:
        request = self._read(api, body)
        options: Json = request.options | {"speculate": self._speculate, "deltas": request.streams}
        adapter = self._adapters[request.name]
        try:
            for prompt in request.prompts:
                self._refuse_huge(prompt)
                request.handles.append(self.engine.submit(prompt, adapter=adapter, **options))
        except BaseException:
            for handle in request.handles:
                handle.cancel()
            raise
        return request

    def _refuse_huge(self, prompt: str | list[Any]) -> None:
        """Refuse a prompt that is far too long for the context, without tokenising all of it."""
        if (context := self.model.config.context_length) is None:
            return
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            asked = (
                m["content"] for m in prompt if m["role"] != "assistant"
            )  # no template cuts it
            prompt = "\n".join(text for text in asked if isinstance(text, str))
        if len(prompt) > 8 * context and (
            isinstance(prompt, list) or clipped(self.model.tokenizer, prompt, context) != prompt
        ):
            raise errors.too_long(f"it has more tokens than the model's context of {context}")


class Progress:
    """Follows a request's handles from the event loop."""

    def __init__(self, request: Translation, watched: "set[Progress]") -> None:
        """`watched` is the server's set of those that are streaming."""
        self._watched, self._streams = watched, request.streams
        self._handles, self._n = request.handles, request.options.get("n", 1)
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._woken_at = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Listen to the engine. However the block ends, what is left of the work is cancelled."""
        try:
            self._watched.update([self] * self._streams)
            for handle in self._handles:
                handle.on_update(self._waker(handle))
            self._woken_at = 0.0  # the first token is sent at once
            yield
        finally:
            self._watched.discard(self)
            for handle in self._handles:
                handle.cancel()
                handle.on_update(lambda: None)  # the waker would keep the handle in a cycle

    async def deltas(self) -> AsyncIterator[list[Delta] | None]:
        """Yield the new deltas until all have ended or one has failed, and None in a long wait."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.QUIET_SECONDS):
                    await self._changed.wait()
            if not self._changed.is_set():
                yield None
            self._changed.clear()
            ended = [handle for handle in self._handles if handle.done]
            deltas = []
            for number, handle in enumerate(self._handles):
                for delta in handle.poll():
                    delta.index += number * self._n
                    deltas.append(delta)
            if deltas:
                yield deltas
            for handle in ended:
                handle.wait()  # which raises its error
            if len(ended) == len(self._handles):
                return

    def answers(self) -> list[Completion]:
        return [done for handle in self._handles for done in handle.results()]

    def _waker(self, handle: Handle) -> Callable[[], None]:
        def wake() -> None:  # on the engine's thread
            pause = min(len(self._watched) * _GATHERING_BY_STREAM, _MOST_GATHERING)
            if (now := monotonic()) - self._woken_at >= max(pause, _LEAST_GATHERING) or handle.done:
                self._woken_at = now
                self._loop.call_soon_threadsafe(self._changed.set)

        return wake
