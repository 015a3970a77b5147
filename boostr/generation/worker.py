"""The thread behind an `Engine`: it takes submissions, steps the scheduler, and reports back."""

import atexit
import threading
import weakref
from collections import Counter, deque
from contextlib import nullcontext
from functools import partial
from time import monotonic

import torch

from boostr.errors import RankError
from boostr.generation.driver import Driver
from boostr.generation.handle import Submission, cancelled
from boostr.generation.request import Request, ScoreRequest
from boostr.ops import context
from boostr.runtime import ranks
from boostr.runtime.team import Reservation, Team

_TRUSTED_SECONDS = 1.0  # how long steps go on before the model is checked for changes again
_REST_SECONDS = 10.0  # of idleness, after which the rows' memory goes back to the system
_LONGEST_WAIT = 3600.0  # seconds without an order, well within the timeout of a split model's ranks
_BLAME_SECONDS = 1.0  # to learn which rank has died, which a collective's error does not say
_TOTALS = "completed", "failed", "cancelled", "prompt_tokens", "cached_tokens", "generated_tokens"


class QueueFull(RuntimeError):
    """An engine already has `max_queue` requests that wait for a row."""


class Worker:
    """Only `put`, `close`, `stats` and `forget_prefixes` are called from other threads."""

    def __init__(self, driver: Driver, capacity: int | None, team: Team) -> None:
        """`capacity` is how many answers may be running or waiting."""
        self._driver, self._capacity, self._team = driver, capacity, team
        self.failure: RankError | None = None  # which has ended the engine of a split model
        self._changed = threading.Condition()  # guards the counts, the flags and new submissions
        self._inbox: deque[Submission] = deque()
        self._unfinished = 0  # answers
        self._totals: Counter[str] = Counter()
        self._is_closing = self._cancels_all = self._must_forget = False
        self._live: dict[Submission, set[Request | ScoreRequest]] = {}  # what is left of each
        self._trusted_until = 0.0
        self.thread = threading.Thread(target=self._run, name="boostr-engine", daemon=True)
        self._reservation = Reservation(self.thread)
        if team.size > 1:
            team.reservation = self._reservation
            ranks.before_leaving(partial(_stop, weakref.ref(self)))
        self.thread.start()
        _workers.add(self)

    def put(self, submission: Submission) -> None:
        """Queue a submission. Raises QueueFull, or RuntimeError once the engine is closed."""
        if not self.thread.is_alive() and not self._is_closing:
            raise RuntimeError("an engine does not survive a fork; make one in this process")
        with self._changed:
            if self._is_closing:
                raise self.failure or RuntimeError("this engine is closed")
            if self._capacity is not None and self._unfinished + _size(submission) > self._capacity:
                raise QueueFull(f"the engine's queue is full, with {self._unfinished} unanswered")
            self._unfinished += _size(submission)
            self._inbox.append(submission)
            self._changed.notify()

    def close(self, *, cancel: bool, wait: bool) -> None:
        if not self.thread.is_alive():  # in a forked child, the lock may be held forever
            self._is_closing = True
            return
        with self._changed:
            self._is_closing = self._reservation.is_ending = True
            self._cancels_all |= cancel
            self._changed.notify()
        if wait and threading.current_thread() is not self.thread:
            self.thread.join()

    def forget_prefixes(self) -> None:
        with self._changed:
            self._must_forget = True
            self._changed.notify()

    def stats(self) -> dict[str, int]:
        with self._changed:
            running = min(len(self._driver.scheduler.running), self._unfinished)
            counts = {"running": running, "waiting": self._unfinished - running}
            counts |= {name: self._totals[name] for name in _TOTALS}
        store, cache = self._driver.runner.reader.store, self._driver.runner.cache
        counts["row_tokens"] = 0 if cache is None else int(cache.lengths.sum())
        return counts | {"prefix_bytes": store.size, "cache_bytes": store.budget}

    def _run(self) -> None:
        try:
            if (device := self._driver.runner.model.device).type == "cuda" and self._team.size > 1:
                torch.cuda.set_device(device)  # each thread has a current card of its own
            self._work()
        except RankError as error:
            if (lines := self._team.lifelines) is not None:
                lines.await_failure(_BLAME_SECONDS)
                lines.fail(str(error))
            failure = RankError(lines.failure if lines and lines.failure else str(error))
            with self._changed:
                self.failure, self._is_closing = failure, True
            for submission in [*self._live, *self._inbox]:
                self._end(submission, failure)
        finally:
            self._team.reservation = None

    def _work(self) -> None:
        while True:
            try:
                if not self._has_work():
                    return self._driver.close()
                self._step()
            except BaseException as error:  # the runner's state is unknown, so it is replaced
                if isinstance(error, RankError) and self._team.size > 1:
                    raise
                for submission in [*self._live]:
                    self._end(submission, error.with_traceback(None))
                self._driver.restart()

    def _has_work(self) -> bool:
        """Wait until there is something to do. Return False if the engine has closed instead."""
        if self._live:
            return True

        def is_wanted() -> bool:
            return bool(self._inbox) or self._is_closing or self._must_forget

        seconds = _REST_SECONDS
        while True:
            with self._changed:
                if self._changed.wait_for(is_wanted, seconds):
                    return bool(self._inbox) or not self._is_closing
            self._driver.rest()
            seconds = _LONGEST_WAIT

    def _step(self) -> None:
        self._admit()
        if self._must_forget:
            self._must_forget = False
            self._driver.forget()
        for submission in [s for s in self._live if s.is_cancelled or self._cancels_all]:
            self._finish(submission, cancelled())
        if not self._live:
            return
        finished = next(iter(self._live)).context.run(self._step_scheduler)
        for submission, left in [*self._live.items()]:
            if submission.streams:
                submission.publish()
            if finished or not left:
                left.difference_update(finished)
                errors = (request.error for request in submission.requests)
                if (
                    error := next((e for e in errors if e is not None), None)
                ) is not None or not left:
                    self._finish(submission, error)

    def _step_scheduler(self) -> list[Request | ScoreRequest]:
        if not (trusted := monotonic() < self._trusted_until):
            self._trusted_until = monotonic() + _TRUSTED_SECONDS
        backend = next(iter(self._live)).backend
        with nullcontext() if backend is None else context.use_backend(backend):
            return self._driver.step(trusted)

    def _admit(self) -> None:
        """Take the new submissions in order. One for another backend waits for the batch to end."""
        for submission in [s for s in self._inbox.copy() if s.is_cancelled or self._cancels_all]:
            self._inbox.remove(submission)
            self._end(submission, cancelled())
        while self._inbox:
            submission = self._inbox[0]
            if submission.backend != next(iter(self._live), submission).backend:
                break
            self._live[self._inbox.popleft()] = left = set()
            self._trusted_until = 0.0
            if submission.threads != torch.get_num_threads():
                torch.set_num_threads(submission.threads)
            for request in submission.requests:
                if isinstance(request, ScoreRequest) or request.finish_reason is None:
                    self._driver.add(request)
                    left.add(request)

    def _finish(self, submission: Submission, error: BaseException | None) -> None:
        for request in self._live[submission]:
            submission.context.run(self._driver.cancel, request)
        self._end(submission, error)

    def _end(self, submission: Submission, error: BaseException | None) -> None:
        self._live.pop(submission, None)
        answers = [r for r in submission.requests if isinstance(r, Request)]
        is_cancelled = submission.is_cancelled or self._cancels_all
        outcome = "completed" if error is None else "cancelled" if is_cancelled else "failed"
        with self._changed:
            self._unfinished -= _size(submission)
            self._totals[outcome] += 1
            self._totals["generated_tokens"] += sum(len(request.tokens) for request in answers)
            if answers and (error is None or answers[0].tokens):
                self._totals["prompt_tokens"] += len(answers[0].prompt)
                self._totals["cached_tokens"] += answers[0].cached_tokens
        submission.end(error)


def _size(submission: Submission) -> int:
    """Return how many places it takes in the queue. All the choices of a `score` take one."""
    return max(sum(isinstance(request, Request) for request in submission.requests), 1)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _stop(reference: weakref.ref[Worker]) -> None:
    if (worker := reference()) is not None:
        worker.close(cancel=True, wait=True)


@atexit.register
def _stop_all() -> None:
    """Python would otherwise end a thread in the middle of a kernel, and abort the process."""
    for worker in [*_workers]:
        worker.close(cancel=True, wait=True)
