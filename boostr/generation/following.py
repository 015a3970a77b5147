"""An engine on a split model: the first rank takes the requests, and the others follow its orders.

Arrivals, cancellations and the clock matter only on the leader. Before each call to its `Driver`,
it tells the others to make the same one. Between orders they sleep in a collective on the host.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from boostr.generation.driver import Driver
from boostr.generation.handle import Submission
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.shadows import Outline, outlines, shadows
from boostr.generation.shared_runner import SharedRunner
from boostr.generation.worker import Worker
from boostr.ops import context
from boostr.runtime import agreement
from boostr.runtime.team import Team

_TOPIC = "an engine's order"


class _Order(NamedTuple):
    added: list[Outline | ScoreRequest]  # since the last order; requests are numbered as they come
    method: str  # of `Driver`
    argument: int  # the number of the request to cancel, or whether a step is trusted
    backend: str | None


_NO_ORDER = _Order([], "", 0, None)  # what a follower passes to the broadcast


class Leader(Driver):
    def __init__(self, new_runner: Callable[[], SharedRunner], team: Team) -> None:
        super().__init__(new_runner)
        self._team, self._count = team, itertools.count()
        self._numbers: dict[Request | ScoreRequest, int] = {}  # of the unfinished requests
        self._added: list[Request | ScoreRequest] = []

    def add(self, request: Request | ScoreRequest) -> None:
        self._numbers[request] = next(self._count)
        self._added.append(request)
        super().add(request)

    def cancel(self, request: Request | ScoreRequest) -> None:
        with self._ordering("cancel", self._numbers.pop(request)):
            super().cancel(request)

    def step(self, trusted: bool) -> list[Request | ScoreRequest]:
        with self._ordering("step", trusted):
            finished = super().step(trusted)
        for request in finished:
            del self._numbers[request]
        return finished

    def forget(self) -> None:
        with self._ordering("forget"):
            super().forget()

    def rest(self) -> None:
        with self._ordering("rest"):
            super().rest()

    def restart(self) -> None:
        self._numbers.clear()
        with self._ordering("restart"):
            super().restart()

    def close(self) -> None:
        with self._ordering("close"):
            super().close()

    @contextmanager
    def _ordering(self, method: str, argument: int = 0) -> Iterator[None]:
        added, self._added = outlines(self._added), []
        with agreement.among(self._team):
            try:
                order = _Order(added, method, argument, context.requested_backend())
                self._team.broadcast(order, _TOPIC)
                yield
            except BaseException as error:
                agreement.confirm(error)
                raise


class Follower(Worker):
    """The engine's thread on a later rank. It ends when the leader's does."""

    def __init__(self, driver: Driver, capacity: int | None, team: Team) -> None:
        self._threads, self._count = torch.get_num_threads(), itertools.count()
        self._requests: dict[int, Request | ScoreRequest] = {}  # the unfinished ones
        super().__init__(driver, capacity, team)

    def put(self, submission: Submission) -> None:
        raise RuntimeError(
            f"only the first rank of a split model, rank {self._team.members[0]}, takes an "
            "engine's prompts; put this call under `if engine.is_leader:`"
        )

    def _work(self) -> None:
        torch.set_num_threads(self._threads)
        with agreement.among(self._team):
            while True:
                order = self._team.broadcast(_NO_ORDER, _TOPIC)
                try:
                    with context.use_backend(order.backend) if order.backend else nullcontext():
                        self._obey(order)
                except BaseException as error:
                    agreement.confirm(error)  # the leader has it too, and decides what follows
                if order.method == "close":
                    return

    def _obey(self, order: _Order) -> None:
        driver = self._driver
        for request in shadows(driver.runner.model, order.added):
            self._requests[next(self._count)] = request
            driver.add(request)
        if order.method == "cancel":
            driver.cancel(self._requests.pop(order.argument))
        elif order.method == "step":
            if finished := set(driver.step(bool(order.argument))):
                self._requests = {n: r for n, r in self._requests.items() if r not in finished}
        else:
            if order.method == "restart":
                self._requests.clear()
            getattr(driver, order.method)()
