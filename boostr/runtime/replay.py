"""Records a decode step once and replays it, for as long as the recording stays valid."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from boostr.ops import context, registry
from boostr.ops.torch_internals import any_autocast_enabled, torch_is_intercepted
from boostr.runtime.backoff import Backoff
from boostr.runtime.foreign import UsersLayers, has_users_code, overridden_method
from boostr.runtime.nested import NestedCalls
from boostr.runtime.plan import Plan, StepFunction
from boostr.runtime.recording import Recording
from boostr.runtime.scene import Scene
from boostr.runtime.setting import op_setting
from boostr.runtime.tape import Unrecordable, tapes_for
from boostr.runtime.watch import Watch

Tensors = tuple[Tensor, ...]
_DEVICES = "cpu", "cuda"  # each names its own backend


class Replay:
    """The recorded step of one cache. A copy of the cache starts without one.

    `steps` counts the steps that were replayed. `obstacle` says why the latest step ran op by op,
    and is None if it was recorded or replayed.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.obstacle: str | None = None
        self.recorded: Plan | None = None
        self.trusted = False  # while set, the check that the model is unchanged is skipped
        self._watches: list[Watch] = []
        self._setting: tuple[object, ...] = ()
        self._nested: NestedCalls | None = None
        self._has_users_code = False
        self._backoff = Backoff()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()

    @property
    def in_python(self) -> list[str]:
        """The users' hooks, layers and ops that the recorded step calls, in order."""
        if self.recorded is None or self._nested is None:
            return []
        calls = (stretch.call for stretch in self.recorded.stretches)
        return [self._nested.scene.describe(call) for call in calls if call is not None]

    def forget(self, obstacle: str | None = None) -> None:
        """Drop the recording, so that the next step makes a new one."""
        self.recorded, self._nested, self._watches, self.obstacle = None, None, [], obstacle

    def run(
        self,
        step: StepFunction,
        inputs: Tensors,
        model: nn.Module,
        states: Sequence[object],
        on_users_code: Callable[[], None] = lambda: None,
    ) -> Any:
        """Return `step(*inputs)`, which may also read the attributes of `model` and `states`.

        `on_users_code` is called before the step begins, if the step may run a user's Python.
        """
        requested = context.requested_backend()
        backend = requested if requested in _DEVICES else inputs[0].device.type
        registry.load(backend)
        setting = (  # what a recording depends on, apart from the model and the cache
            id(model),
            op_setting(),
            context.recording.get() is None,
            torch.is_grad_enabled(),
            [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        )
        is_outdated = setting != self._setting or self.outdated()
        if is_outdated:
            self.forget("the model or its setting changes too often")
            self._setting, self._has_users_code = setting, has_users_code(model)
        if self._has_users_code:
            on_users_code()
        if is_outdated and self._backoff.allows_recording():
            return self._record(backend, step, inputs, model, states)
        if (plan := self.recorded) is None:
            return step(*inputs)
        if self._nested is None:
            outputs = plan.run(step, inputs, {})
        else:
            with self._nested.serving(self._nested.layers) as shared:
                outputs = plan.run(step, inputs, shared)
        if plan.is_spoilt:
            self.forget("users' code did something else than when the step was recorded")
        else:
            self._backoff.note_replay()
            self.steps += 1
        return outputs

    def outdated(self) -> bool:
        """Return whether the model or the cache has changed since the step was recorded."""
        if not self._watches or (self.recorded is not None and self.recorded.is_spoilt):
            return True
        if self.trusted:
            return False
        moved = self.recorded is not None and self.recorded.moved()
        return moved or any(map(Watch.changed, self._watches))

    def _record(
        self,
        backend: str,
        step: StepFunction,
        inputs: Tensors,
        model: nn.Module,
        states: Sequence[object],
    ) -> Any:
        watch = Watch([], UsersLayers(), model=model)
        try:
            if name := overridden_method(model):
                raise Unrecordable(f"the model's own {name} runs a user's code")
            if obstacle := _obstacle_on_this_thread():
                raise Unrecordable(obstacle)
            scene = Scene(model, states, tapes_for(backend, inputs[0].device))
        except Unrecordable as error:
            self.obstacle, self._watches = str(error), [watch]
            return step(*inputs)
        scene.look_at_states()
        nested = NestedCalls(scene)
        own = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        with nested.serving(scene.paths):
            recording = Recording(scene, model, watch)
            outputs, plan = recording.record(step, own)
        self.obstacle, self._watches = recording.obstacle, [watch]
        if plan is not None:
            self.recorded, self._has_users_code = plan, plan.runs_users_code
            self._watches.append(Watch(recording.states, scene.users))
            if plan.runs_users_code:
                # Each stretch watches the layers that run in it. This covers the rest.
                rest = Watch([], scene.users, model=model, without=recording.outermost)
                plan.stretches[-1].watches.append(rest)
                self._nested = nested
        return outputs


def _obstacle_on_this_thread() -> str | None:
    if torch_is_intercepted() or context.recording.get() is not None:
        return "torch ops are being traced"
    if context.requested_backend() == context.REFERENCE:
        return "the ops run on the 'reference' backend"
    return "autocast is on" if any_autocast_enabled() else None
