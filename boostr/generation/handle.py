"""A submitted prompt as its two threads see it: the engine's `Submission`, the caller's `Handle`.

Neither side takes a lock, so a slow caller never holds up the engine.
"""

import contextvars
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue

import torch

from boostr.generation.request import Request, ScoreRequest
from boostr.generation.results import Completion, Delta

_log = logging.getLogger("boostr")


class Submission:
    """The requests of one call, and what of the caller's context they run in."""

    def __init__(
        self, requests: Sequence[Request | ScoreRequest], backend: str | None, streams: bool
    ) -> None:
        self.requests, self.backend, self.streams = requests, backend, streams
        self.context, self.threads = contextvars.copy_context(), torch.get_num_threads()
        self.deltas: deque[Delta] = deque()
        self.error: BaseException | None = None
        self.ended = threading.Event()  # set after the last delta and any error
        self.is_cancelled = False
        self.on_update: Callable[[], object] | None = None

    def publish(self) -> None:
        """Pass on what the latest step has added."""
        live = (r for r in self.requests if isinstance(r, Request) and r.error is None)
        if deltas := [delta for request in live if (delta := request.delta())]:
            self.deltas += deltas
            self.notify()

    def end(self, error: BaseException | None) -> None:
        self.error = error
        self.ended.set()
        self.notify()

    def notify(self) -> None:
        try:
            if (callback := self.on_update) is not None:
                callback()
        except Exception as error:  # such as a closed event loop: no one is left to read
            _log.debug("cancelling a request whose callback raised %r", error)
            self.on_update, self.is_cancelled = None, True


class Handle:
    """A prompt that an `Engine` is answering. Dropping the handle cancels it.

    Iterating over it waits for each `Delta`, and then raises any error. One thread should read it.
    """

    def __init__(self, submission: Submission, thread: threading.Thread, owner: object) -> None:
        self._submission, self._thread = submission, thread
        self._owner = owner  # the engine, which would close if it were dropped
        self._requests = [r for r in submission.requests if isinstance(r, Request)]

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Delta]:
        self._refuse_engines_thread()
        updates: SimpleQueue[None] = SimpleQueue()
        self.on_update(lambda: updates.put(None))
        try:
            while not self.done:
                updates.get()
                yield from self.poll()
            yield from self.poll()
            self.wait()
        finally:
            self.cancel()

    @property
    def prompt_tokens(self) -> list[int]:
        return self._requests[0].prompt

    @property
    def cached_tokens(self) -> int:
        """As in the first `Completion`. It is known once a delta has come."""
        return self._requests[0].cached_tokens

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way. A `poll` after this is True gives the last deltas."""
        return self._submission.ended.is_set()

    def poll(self) -> list[Delta]:
        """Return the deltas that have come since the last call, without waiting."""
        deltas = self._submission.deltas
        return [deltas.popleft() for _ in range(len(deltas))]

    def on_update(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once now, and on the engine's thread after new deltas and at the end.

        It must return at once, as `loop.call_soon_threadsafe` does. If it raises, the request is
        cancelled. It replaces any earlier callback.
        """
        self._submission.on_update = callback
        self._submission.notify()

    def cancel(self) -> None:
        """Stop answering, after the step in progress. It does nothing if the answer has ended."""
        self._submission.is_cancelled = True

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the end, and raise the request's error, CancelledError or TimeoutError."""
        if not self.done:
            self._refuse_engines_thread()
        if not self._submission.ended.wait(timeout):
            raise TimeoutError(f"the answer has not ended after {timeout} seconds")
        if (error := self._submission.error) is not None:
            raise error

    def results(self, timeout: float | None = None) -> list[Completion]:
        """`wait`, and return the `n` answers."""
        self.wait(timeout)
        return [request.completion() for request in self._requests]

    def _refuse_engines_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a callback, hook or logits_processor runs on the engine's thread, and so cannot "
                "wait for an answer from that engine"
            )


def cancelled() -> CancelledError:
    return CancelledError("the request was cancelled, or its engine was closed")
