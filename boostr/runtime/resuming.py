"""Finishes a replayed step op by op, when users' code has done something that the plan cannot.

It may have returned another dtype than before, for example, or changed a layer that is yet to run.
The step's Python then starts again from the top, but up to that call nothing is computed: each op
is handed its recorded result, which holds this step's values if anything later reads it. So no
state advances twice, and none of the users' code runs twice.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from boostr.ops.arguments import Args, Kwargs, map_leaves
from boostr.ops.registry import Op
from boostr.ops.torch_internals import run_hooks
from boostr.runtime.calls import UsersCall
from boostr.runtime.copies import Run, Twin, rejoin
from boostr.runtime.gates import Gates
from boostr.runtime.listening import Listener
from boostr.runtime.passes import PerPass


class Computed(NamedTuple):
    """An op or a torch op that a step ran, and what it returned."""

    target: object
    result: Any


Event = Computed | UsersCall


class Script(NamedTuple):
    """What a recorded step did, in order, and the `forward` that each module had then."""

    events: Sequence[Event]
    forwards: Mapping[nn.Module, Callable[..., Any]]


def resume(
    step: Callable[..., Any],
    inputs: Sequence[Tensor],
    script: Script,
    run: Run,
    last: UsersCall,
    result: Any,
) -> Any:
    """Return the step's outputs, given that the plan has run until `last` returned `result`."""
    places = (event.place for event in script.events if isinstance(event, UsersCall))
    with Gates([*script.forwards, *(place for place in places if isinstance(place, nn.Module))]):
        return _FastForward(script, run, last, result).listen(step, inputs)


class _FastForward(Listener):
    def __init__(self, script: Script, run: Run, last: UsersCall, result: Any) -> None:
        super().__init__()
        self._events, self._forwards = deque(script.events), script.forwards
        self._run, self._last, self._result = run, last, result
        self._twins: list[tuple[PerPass, Twin]] = []
        self._has_arrived = False

    def run_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        # The recording is followed rather than the module, which may have changed since.
        if self._is_next(module, "layer"):
            return self._returned(args, kwargs)
        if has_pre_hook := self._is_next(module, "pre-hook"):
            args, kwargs = self._returned(args, kwargs)
        out = self._forwards.get(module, module.forward)(*args, **kwargs)
        if self._has_arrived:
            # A module that had no hook runs none, as in torch. Its `args` may be out of date.
            is_hooked = has_pre_hook or any(_is_call(e, module, "hook") for e in self._events)
            return run_hooks(module, args, kwargs, out) if is_hooked else out
        return self._returned(args, kwargs, out) if self._is_next(module, "hook") else out

    def run_op(self, op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return self._returned(args, kwargs) if self._is_next(op, "op") else self._computed(op)

    def run_torch_op(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._computed(func)

    def _is_next(self, place: object, role: str) -> bool:
        return _is_call(self._events[0], place, role)

    def _computed(self, target: object) -> Any:
        event = self._events.popleft()
        if not isinstance(event, Computed) or event.target is not target:
            raise RuntimeError(
                "in the middle of a step, a hook or a layer changed what an earlier layer does; "
                "make such a change between steps, or call the model again"
            )
        return event.result

    def _returned(self, *arguments: Any) -> Any:
        """Return what the next call of users' code returned, in terms of this pass's `Step`."""
        call = self._events.popleft()
        assert isinstance(call, UsersCall)
        leaves: list[Any] = []
        map_leaves(leaves.append, arguments)
        passes = [value for value in leaves if isinstance(value, PerPass)]
        ours = {}
        for copier, value in zip(call.passes, passes, strict=True):
            ours[id(copier.original)], twin = value, self._run.twins[copier]
            value._handover.values |= twin.value._handover.values
            self._twins.append((value, twin))
        if call is not self._last:
            return map_leaves(lambda value: ours.get(id(value), value), call.recorded)
        self.stop()
        self._has_arrived = True
        for value, twin in self._twins:
            rejoin(value, twin)
        return self._result


def _is_call(event: Event, place: object, role: str) -> bool:
    return isinstance(event, UsersCall) and event.place is place and event.role == role
