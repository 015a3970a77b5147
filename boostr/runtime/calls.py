"""The calls into Python that a plan makes between its native segments."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, map_tensors, tensors_in, writable
from boostr.runtime.copies import Copier, Key, PassCopier, Run, Take, Taker, key_of
from boostr.runtime.passes import PerPass
from boostr.runtime.tape import Unrecordable, new_results


class LibraryCall:
    """A torch op, or the reference of one of boostr's ops, for which there is no native form.

    Those keep no tensor, so they can work on the plan's own.
    """

    def __init__(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        fresh = new_results(result, tensors_in((args, kwargs)))
        if not writable(*fresh):
            raise Unrecordable(f"{function} returns an expanded tensor")
        self._function, self.reads = function, tensors_in((args, kwargs))
        self._args, self._kwargs = map_tensors(Tensor.detach, (args, kwargs))
        results = enumerate(tensors_in([result]))
        self._results = [(at, t.detach()) for at, t in results if any(t is new for new in fresh)]

    def __call__(self) -> None:
        results = tensors_in([self._function(*self._args, **self._kwargs)])
        for at, buffer in self._results:
            buffer.copy_(results[at])

    def moved(self) -> bool:
        return False  # torch looks up the addresses on every call


class UsersCall:
    """A call of users' code. It gets copies, which it may keep, change in place, or return.

    `place` is the module or the op, and `role` says which of its code this is.
    """

    recorded: Any  # what stands for its result in the recording

    def __init__(
        self,
        place: object,
        role: str,
        function: Callable[..., Any],
        arguments: Args,
        made: Container[int],
        pass_copier: Callable[[PerPass], PassCopier],
        handed: dict[Key, Tensor],
        written: Container[int],
    ) -> None:
        """`handed` has the plan's tensors of which users' code may hold a copy, and gains this
        call's. Those in the storages that ops have `written` since the last call are copied anew.
        """
        self._stale = [key for key in handed if key[0] in written]
        self._handed = handed
        self.place, self.role, self._function = place, role, function
        self._arguments = Copier(arguments, made, pass_copier, handed)
        self.passes = self._arguments.passes
        # What layers have handed over since users' code last saw each step.
        news = [(copier, _news_for(copier)) for copier in self.passes]
        self._sent = [(copier, Copier(values, made)) for copier, values in news if values]
        self._received: list[tuple[PassCopier, str, Take]] = []
        self._changeable = [*handed.items()]  # it may also write to what an earlier call kept
        self._take: Take = lambda *_: False
        self.made: list[Tensor] = []

    @property
    def reads(self) -> list[Tensor]:
        """The plan's tensors that the code gets copies of."""
        copiers = (
            self._arguments,
            *(news for _, news in self._sent),
            *(p.fields for p in self.passes),
        )
        return [buffer for copier in copiers for buffer in copier.buffers]

    def first(self, run: Run, state: Container[int]) -> tuple[Any, str | None]:
        """Make the call that is recorded. Return its result, and any obstacle to replaying it."""
        result, is_settled = self._call(run)
        if not is_settled:
            return result, "sets an attribute of the step"
        given = self._arguments.constants
        try:
            taker = Taker(result, run, given, state)
            self.recorded, self._take, self.made = taker.recorded, taker.take, [*taker.buffers]
            for copier in self.passes:
                for name, value in copier.twin(run).value._handover.values.items():
                    if name not in copier.handed:
                        taker = Taker(value, run, given, state)
                        copier.handed[name] = copier.original._handover.values[name] = (
                            taker.recorded
                        )
                        self._received.append((copier, name, taker.take))
                        self.made += taker.buffers
        except Unrecordable as error:
            return result, str(error)
        self._handed |= {key_of(buffer): buffer for buffer in self.made}
        return result, None

    def only_later_reads(self, storages: Container[int]) -> None:
        """Stop copying changes back to the arguments that nothing reads afterwards."""
        self._changeable = [pair for pair in self._changeable if pair[0][0] in storages]

    def __call__(self, run: Run) -> tuple[Any, bool]:
        """Make the call again. Return its result, and whether the rest of the plan fits that."""
        result, fits = self._call(run)
        for copier, name, take in self._received:
            fits &= take(copier.twin(run).value._handover.values.get(name), run)
        return result, fits and self._take(result, run)

    def _call(self, run: Run) -> tuple[Any, bool]:
        for key in self._stale:
            run.copies.pop(key, None)
        arguments, _ = self._arguments(run)
        for copier, news in self._sent:
            copier.twin(run).value._handover.values.update(news(run)[0])
        result, is_settled = self._function(*arguments), True
        for key, buffer in self._changeable:
            copy = run.copies.get(key)
            if copy is not None and copy.shape == buffer.shape:  # unless it was reshaped in place
                buffer.copy_(copy)
        for copier in self.passes:
            is_settled &= copier.settle(run)
        return result, is_settled


def _news_for(copier: PassCopier) -> dict[str, Any]:
    values, handed = copier.original._handover.values, copier.handed
    news = {name: v for name, v in values.items() if name not in handed or handed[name] is not v}
    handed.update(news)
    return news
