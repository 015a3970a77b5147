"""A recorded step: native segments, with calls of users' code between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from boostr.ops import context
from boostr.runtime.calls import LibraryCall, UsersCall
from boostr.runtime.copies import Copier, Run
from boostr.runtime.resuming import Script, resume
from boostr.runtime.tape import Segment
from boostr.runtime.watch import Watch

StepFunction = Callable[..., Any]  # from tensors to tensors, in tuples, lists or dicts


@dataclass
class Stretch:
    """What runs up to the next `call` of users' code, or to the end of the step."""

    segments: list[Segment] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list)  # over what users' code may have changed
    call: UsersCall | None = None

    def is_outdated(self) -> bool:
        for segment in self.segments:
            if segment.moved():
                return True
        return any(map(Watch.edited, self.watches))


@dataclass(eq=False)
class Plan:
    """Repeats a step on new inputs."""

    inputs: Sequence[Tensor]
    read: Sequence[int]  # the numbers of the inputs that the step needs
    written: Sequence[int]  # and of those that it may change in place
    stretches: Sequence[Stretch]
    outputs: Copier
    calls: context.Calls  # of the ops in the native segments, for traces
    script: Script
    asynchronous: bool  # whether a run returns while a device still works on the step
    is_spoilt: bool = False  # once a step has gone on op by op, since others now hold its tensors

    @property
    def runs_users_code(self) -> bool:
        return len(self.stretches) > 1

    @cached_property
    def is_native(self) -> bool:
        """Whether boostr's kernels do all of it, and none of torch's or a user's."""
        calls_torch = any(isinstance(segment, LibraryCall) for segment in self.segments)
        return not calls_torch and not self.runs_users_code

    @property
    def segments(self) -> list[Any]:
        return [segment for stretch in self.stretches for segment in stretch.segments]

    def moved(self) -> bool:
        """Return whether a tensor that the plan points at has moved to other memory."""
        return any(segment.moved() for segment in self.segments)

    def run(self, step: StepFunction, inputs: Sequence[Tensor], shared: dict[object, Any]) -> Any:
        """Return what `step(*inputs)` would. That is called only if the plan stops fitting."""
        for number in self.read:
            self.inputs[number].copy_(inputs[number])
        run, call, result, fits = Run(shared), None, None, True
        for stretch in self.stretches:
            if not fits or (stretch.watches and stretch.is_outdated()):
                self.is_spoilt = True
                for number in set(range(len(inputs))).difference(self.read):
                    self.inputs[number].copy_(inputs[number])
                if call is None:
                    return step(*self.inputs)
                return resume(step, self.inputs, self.script, run, call, result)
            for segment in stretch.segments:
                segment()
            if (call := stretch.call) is not None:
                result, fits = call(run)
        context.count_all(self.calls)
        return self.outputs(run)[0]
