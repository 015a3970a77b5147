"""Records a decode step once and replays it, for as long as the recording stays valid."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from boostr.ops import context, registry
from boostr.ops.torch_internals import torch_is_intercepted
from boostr.runtime.foreign import has_users_code
from boostr.runtime.watch import Watch

Tensors = tuple[Tensor, ...]
StepFunction = Callable[..., Tensors]  # from tensors to tensors


class RecordedStep(Protocol):
    asynchronous: bool  # whether a call returns while a device still works on the step

    def __call__(self, inputs: Tensors) -> Tensors: ...

    def moved(self) -> bool:
        """Return whether a tensor that the recording points at has moved to other memory."""


# A recorder runs the step once, and returns its outputs with a recording that repeats it on
# new inputs, or else with the reason why it cannot be recorded.
Recorder = Callable[[StepFunction, Tensors], tuple[Tensors, RecordedStep | str]]
_DEVICES = "cpu", "cuda"  # each names its own backend


class Replay:
    """The recorded step of one cache. A copy of the cache starts without one.

    `steps` counts the steps that were replayed. `obstacle` says why the latest step ran op by op,
    and is None if it was recorded or replayed.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.obstacle: str | None = None
        self.recorded: RecordedStep | None = None
        self._calls: context.Calls = Counter()
        self._watch: Watch | None = None
        self._setting: tuple[object, ...] = ()
        self.trusted = False  # while set, the check that the model is unchanged is skipped

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()

    def forget(self, obstacle: str | None = None) -> None:
        """Drop the recording, so that the next step makes a new one."""
        self.recorded, self._watch, self.obstacle = None, None, obstacle

    def run(
        self,
        step: StepFunction,
        inputs: Tensors,
        model: nn.Module,
        states: Iterable[object],
        on_users_code: Callable[[], None] = lambda: None,
    ) -> Tensors:
        """Return `step(*inputs)`, which may also read the attributes of `model` and `states`.

        `on_users_code` is called before the step begins, if the step may run a user's Python.
        """
        if self.recorded is None and has_users_code(model):
            on_users_code()
        if torch_is_intercepted() or context.recording.get() is not None:
            self.forget("torch ops are being traced")
            return step(*inputs)
        requested = context.requested_backend()
        backend = requested if requested in _DEVICES else inputs[0].device.type
        registry.load(backend)
        setting = (  # what a recording depends on, apart from the model and the cache
            id(model),
            requested,
            registry.revision,
            _autocast_is_on(),
            torch.is_inference_mode_enabled(),
            [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        )
        if setting != self._setting or self.outdated():
            self._setting = setting
            if self.recorded is not None and has_users_code(model):
                on_users_code()
            return self._record(backend, step, inputs, model, states)
        if self.recorded is None:
            return step(*inputs)
        outputs = self.recorded(inputs)
        context.count_all(self._calls)
        self.steps += 1
        return outputs

    def outdated(self) -> bool:
        """Return whether the model or the cache has changed since the step was recorded."""
        if self._watch is None:
            return True
        if self.trusted:
            return False
        return self._watch.changed() or (self.recorded is not None and self.recorded.moved())

    def _record(
        self,
        backend: str,
        step: StepFunction,
        inputs: Tensors,
        model: nn.Module,
        states: Iterable[object],
    ) -> Tensors:
        self.forget()
        watch = Watch(model, states)
        recorder = _recorder(backend)
        outcome: RecordedStep | str | None = watch.obstacle
        if _autocast_is_on():
            outcome = "autocast is on"
        if outcome or recorder is None:
            outputs = step(*inputs)
            outcome = outcome or f"no backend replays steps on {backend}"
        else:
            with context.trace() as self._calls:
                outputs, outcome = recorder(step, inputs)
            if not isinstance(outcome, str) and watch.changed():
                outcome = "a module changes its own attributes during the step"
        if isinstance(outcome, str):
            self.obstacle = outcome
        else:
            self.recorded = outcome
        self._watch = watch
        return outputs


def _autocast_is_on() -> bool:
    return any(map(torch.is_autocast_enabled, _DEVICES))


def _recorder(backend: str) -> Recorder | None:
    if backend == "cpu":
        from boostr.runtime.cpu.recorder import record as record_cpu

        return record_cpu
    if backend == "cuda" and importlib.util.find_spec("triton"):
        from boostr.runtime.cuda.recorder import record as record_cuda

        return record_cuda
    return None
