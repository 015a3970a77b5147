"""Runs a decode step from a recording, whichever backend makes it."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from boostr.ops import context, registry
from boostr.runtime.watch import Watch

Tensors = tuple[Tensor, ...]
StepFunction = Callable[..., Tensors]  # from tensors to tensors


class Plan(Protocol):
    asynchronous: bool  # whether a call returns while a device still works on the step

    def __call__(self, inputs: Tensors) -> Tensors: ...

    def moved(self) -> bool:
        """Whether memory that the plan points at is no longer where it was."""


# A recorder runs the step once, and returns its outputs with a plan that repeats it on new
# inputs, or else with the reason why there can be none.
Recorder = Callable[[StepFunction, Tensors], tuple[Tensors, Plan | str]]
_DEVICES = "cpu", "cuda"  # each names its own backend


class Replay:
    """One cache's recorded step. A copy starts afresh.

    `steps` counts the steps that were replayed. `obstacle` says why the latest step ran op by op,
    and is None if it was recorded or replayed.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.obstacle: str | None = None
        self._plan: Plan | None = None
        self._calls: context.Calls = Counter()
        self._watch: Watch | None = None
        self._setting: tuple[object, ...] = ()
        self.trusted = False  # while set, the model is taken to be as it was at the last step

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()

    @property
    def asynchronous(self) -> bool:
        return self._plan is not None and self._plan.asynchronous

    def forget(self, obstacle: str | None = None) -> None:
        self._plan, self._watch, self.obstacle = None, None, obstacle

    def run(
        self, step: StepFunction, inputs: Tensors, model: nn.Module, states: Iterable[object]
    ) -> Tensors:
        """`step(*inputs)`, whose other inputs are the attributes of `model` and of `states`."""
        if registry.torch_is_intercepted() or context.recording.get() is not None:
            self.forget("torch ops are being traced")
            return step(*inputs)
        requested = context.requested_backend()
        backend = requested if requested in _DEVICES else inputs[0].device.type
        registry.load(backend)
        setting = (  # what a plan depends on, apart from the model and the cache
            id(model),
            requested,
            registry.revision,
            torch._C._is_any_autocast_enabled(),
            torch.is_inference_mode_enabled(),
            [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        )
        if setting != self._setting or self.outdated():
            self._setting = setting
            return self._record(backend, step, inputs, model, states)
        if self._plan is None:
            return step(*inputs)
        outputs = self._plan(inputs)
        context.count_all(self._calls)
        self.steps += 1
        return outputs

    def outdated(self) -> bool:
        """Whether the model or the cache has changed since the step was recorded."""
        if self._watch is None:
            return True
        if self.trusted:
            return False
        return self._watch.changed() or (self._plan is not None and self._plan.moved())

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
        outcome: Plan | str | None = watch.obstacle
        if torch._C._is_any_autocast_enabled():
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
            self._plan = outcome
        self._watch = watch
        return outputs


def _recorder(backend: str) -> Recorder | None:
    if backend == "cpu":
        from boostr.runtime.cpu.recorder import record as record_cpu

        return record_cpu
    if backend == "cuda" and importlib.util.find_spec("triton"):
        from boostr.runtime.cuda.recorder import record as record_cuda

        return record_cuda
    return None
