"""The scheduler: decides, step by step, which requests are prefilled, decoded or scored.

It handles no tensors. The runner does that, so that this can be tested with a scripted one.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from boostr.generation.request import Request, ScoreRequest
from boostr.generation.runner import Runner
from boostr.runtime import agreement


class Scheduler:
    """Continuous batching: a request waits, is prefilled, takes a free row, and decodes there.

    A runner may prefill just a slice of a prompt, and ask for decode steps before the next.
    It serves one thread. A request that fails gets an `error`, and the others go on.
    """

    def __init__(self, runner: Runner) -> None:
        self.waiting: deque[Request] = deque()
        self.prefilled: deque[Request] = deque()  # these have a first token, and need a row
        self.running: list[Request] = []
        self._runner, self.lockstep = runner, runner.lockstep
        self._scoring: set[ScoreRequest] = set()
        self._out_of_memory = False  # if so, nothing is admitted until a request leaves
        self._steps_owed = 0  # decode steps that come before any more prefilling or scoring
        self._has_scored = False  # whether scoring had the last turn, and not a prefill

    @property
    def busy(self) -> bool:
        return bool(self.running or self.prefilled or self.waiting or self._scoring)

    @property
    def free_rows(self) -> int:
        return 0 if self._out_of_memory else self._runner.max_rows - len(self.running)

    def add(self, request: Request | ScoreRequest) -> None:
        """Queue a request. No work is done until `step`."""
        if self.lockstep is not None:
            self.lockstep.note_request(request)
        if isinstance(request, ScoreRequest):
            self._scoring.add(request)
            self._runner.scores.add(request)
        elif request.finish_reason is None or self._runner.keeps_cache:
            self.waiting.append(request)  # a caller's cache takes the prompt even with no answer

    def cancel(self, request: Request | ScoreRequest) -> None:
        """Drop a request wherever it is, and free its row. It keeps the tokens that it has."""
        if isinstance(request, ScoreRequest):
            self._scoring.discard(request)
            return self._runner.scores.discard(request)
        self._out_of_memory = False  # it may have held the memory, or been the one to lack it
        for queue in self.running, self.prefilled, self.waiting:
            if request in queue:
                queue.remove(request)
                return self._runner.release(request)

    def step(self, *, trusted: bool = False) -> list[Request | ScoreRequest]:
        """Do the next piece of work, and return the requests that it finished.

        `trusted` promises that none of the user's code has run since the last step. The check for
        changes to the model, a twentieth of a small model's decode step, is then skipped.
        """
        if self.lockstep is None:
            return self._step(trusted)
        return self.lockstep.step(lambda: self._step(trusted), goes_on=lambda: self.busy)

    def _step(self, trusted: bool) -> list[Request | ScoreRequest]:
        self._runner.begin_step(trusted)
        touched: list[Request] = []
        finished: list[Request | ScoreRequest] = []
        must_decode = self.running and (self._steps_owed or self._runner.is_ahead)
        can_admit = not must_decode and self.free_rows and (self.prefilled or self.waiting)
        if self._scoring and not must_decode and not (can_admit and self._has_scored):
            finished += self._runner.scores.step()
            self._scoring.difference_update(finished)
            self._steps_owed, self._has_scored = 1, True
        elif can_admit:
            touched = self._admit()
            self._steps_owed, self._has_scored = self._runner.steps_owed, False
        elif self.running:
            self._runner.decode(may_shrink=not (self.prefilled or self.waiting or self._scoring))
            touched, self._steps_owed = self.running, max(self._steps_owed - 1, 0)
        for request in [request for request in touched if request.finish_reason is not None]:
            self.cancel(request)
            finished.append(request)
        return finished

    def run(self, requests: Iterable[Request | ScoreRequest]) -> Iterator[Request | ScoreRequest]:
        """Add the requests, yield each as it finishes, and close."""
        for request in requests:
            self.add(request)
        while self.busy:
            yield from self.step()
        self.close()

    def close(self) -> None:
        """Keep the recorded step for a later call. Dropping the scheduler frees it instead."""
        if self.lockstep is not None:
            self.lockstep.check()
        for request in [*self.running, *self.prefilled, *self.waiting]:
            self.cancel(request)
        self._runner.close()

    def _admit(self) -> list[Request]:
        """Prefill some requests unless some are ready, give them rows, and return those touched."""
        touched: list[Request] = []
        try:
            if not self.prefilled:
                touched = [*self._runner.prefill([*self.waiting])]
                for request in touched:
                    self.waiting.remove(request)
                self.prefilled += touched
            ready = deque(request for request in self.prefilled if request.finish_reason is None)
            while ready and self.free_rows:
                self._runner.place(ready[0], [*ready, *self.waiting][1:])
                self.prefilled.remove(ready[0])
                self.running.append(request := ready.popleft())
                touched += [request] * (request not in touched)  # placing it may have failed it
        except MemoryError as error:
            agreement.confirm(error)
            if self.running:
                self._out_of_memory = True
            elif not self._runner.free_memory():
                queued = (r for r in (*self.prefilled, *self.waiting) if r.finish_reason is None)
                (request := next(queued, None) or self.waiting[0]).fail(error)
                touched += [request] * (request not in touched)
        return touched
