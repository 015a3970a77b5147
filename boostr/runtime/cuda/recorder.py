"""Turns a decode step into a CUDA graph: it is recorded, fused, and then captured."""

import contextvars
import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.interrupts import interrupt_deferred
from boostr.ops import context
from boostr.ops.arguments import map_tensors, tensors_in
from boostr.ops.torch_internals import version_of
from boostr.runtime.cuda import fusion
from boostr.runtime.cuda.tape import Call, Tape, new_results, storage_id
from boostr.runtime.replay import StepFunction, Tensors

_capturing = threading.Lock()


def record(step: StepFunction, inputs: Tensors) -> tuple[Tensors, "GraphStep | str"]:
    """Run the step. Return its outputs, and its graph or the reason why there is none."""
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
    tape = Tape(inputs[0].device)
    outputs = tape.listen(step, inputs)
    if tape.obstacle:
        return outputs, tape.obstacle
    try:
        return outputs, _untraced(GraphStep, tape, inputs, outputs)
    except RuntimeError as error:
        return outputs, f"the step cannot be captured ({str(error).splitlines()[0]})"


class GraphStep:
    """Repeats a step on new inputs. In Triton's interpreter it makes the calls one by one."""

    asynchronous = True

    def __init__(self, tape: Tape, inputs: Tensors, outputs: Tensors) -> None:
        calls = fusion.fused(tape.calls, outputs)
        self.targets = [call.target for call in calls]
        self._inputs = inputs
        made = {name for call in calls for name in call.makes}
        held = {storage_id(t): t.untyped_storage() for call in calls for t in call.inputs}
        self._storages = [storage for name, storage in held.items() if name not in made]
        self._host_tensors = tape.host_tensors
        self._places = self._current_places()
        run = functools.partial(_execute, calls, tuple(output.detach() for output in outputs))
        self._run = _captured(run, inputs[0].device) if inputs[0].is_cuda else run

    def moved(self) -> bool:
        return self._current_places() != self._places

    def __call__(self, inputs: Tensors) -> Tensors:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        return tuple(output.clone() for output in _untraced(self._run))

    def _current_places(self) -> list[int]:
        versions = [0 if t.is_inference() else version_of(t) for t in self._host_tensors]
        return [*map(torch.UntypedStorage.data_ptr, self._storages), *versions]


def _untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call it outside any trace, which counts a replay as the ops recorded before fusion."""

    def run() -> Any:
        with context.use_backend("cuda"):
            return function(*args)

    return contextvars.Context().run(run)


def _execute(calls: Sequence[Call], outputs: Tensors) -> Tensors:
    """Make the calls again. Each new result replaces the recorded one in all of its views."""
    fresh: dict[int, Tensor] = {}
    kept = set(map(storage_id, outputs))
    last_use = {name: call for call in calls for name in call.reads if name not in kept}

    def current(old: Tensor) -> Tensor:
        if (new := fresh.get(storage_id(old))) is None:
            return old
        place = old.storage_offset(), old.shape, old.stride()
        return old.new_empty(0).set_(new.untyped_storage(), *place)

    for call in calls:
        args, kwargs = map_tensors(current, (call.args, call.kwargs))
        results = new_results(call.target(*args, **kwargs), tensors_in((args, kwargs)))
        for old, new in zip(call.results, results, strict=True):
            fresh[storage_id(old)] = _laid_out_as(old, new)
        for name in call.reads:
            if last_use.get(name) is call:
                fresh.pop(name, None)
    return tuple(map(current, outputs))


def _laid_out_as(old: Tensor, new: Tensor) -> Tensor:
    dense = old.is_contiguous() and new.is_contiguous()
    if (dense or old.stride() == new.stride()) and old.storage_offset() == new.storage_offset():
        return new
    buffer = old.new_empty(old.untyped_storage().nbytes() // old.itemsize)
    return buffer.as_strided(old.shape, old.stride(), old.storage_offset()).copy_(new)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _captured(run: Callable[[], Tensors], device: torch.device) -> Callable[[], Tensors]:
    """Capture `run` as a graph. `torch.cuda.graph` would also synchronise and empty the cache."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    with _capturing, interrupt_deferred(), torch.cuda.stream(_side_stream(device)):
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.inference_mode(False):  # it makes tensors that all later graphs share
                graph.capture_begin(capture_error_mode="relaxed")
            outputs = run()
        finally:
            if collects:
                gc.enable()
            graph.capture_end()

    def replay() -> Tensors:
        with torch.cuda.device(device):
            graph.replay()
        return outputs

    return replay
