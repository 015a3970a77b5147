"""All that an engine's thread does to its scheduler and runner."""

from collections.abc import Callable

from boostr.generation.request import Request, ScoreRequest
from boostr.generation.scheduler import Scheduler
from boostr.generation.shared_runner import SharedRunner


class Driver:
    """Nothing else changes those two, so ranks that make the same calls here stay in step."""

    def __init__(self, new_runner: Callable[[], SharedRunner]) -> None:
        self._new_runner = new_runner
        self.runner = new_runner()
        self.scheduler = Scheduler(self.runner)

    def add(self, request: Request | ScoreRequest) -> None:
        self.scheduler.add(request)

    def cancel(self, request: Request | ScoreRequest) -> None:
        self.scheduler.cancel(request)

    def step(self, trusted: bool) -> list[Request | ScoreRequest]:
        return self.scheduler.step(trusted=trusted)

    def forget(self) -> None:
        """Drop the kept prefixes."""
        self.runner.reader.forget()

    def rest(self) -> None:
        self.runner.rest()

    def restart(self) -> None:
        """Drop every request, and free the memory."""
        self.runner.reader.forget()
        self.runner = self._new_runner()
        self.scheduler = Scheduler(self.runner)

    def close(self) -> None:
        Driver.restart(self)
