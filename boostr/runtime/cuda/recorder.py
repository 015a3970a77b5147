"""Turns a segment into a CUDA graph: its ops are recorded, fused, and then captured."""

import contextvars
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, map_tensors, tensors_in
from boostr.ops.torch_internals import version_of
from boostr.runtime.cuda import fusion
from boostr.runtime.cuda.call import Call
from boostr.runtime.cuda.graph import Graph
from boostr.runtime.tape import Tape, Unrecordable, new_results, storage_id

T = TypeVar("T")
aten = torch.ops.aten


class GraphTape(Tape):
    """Collects a segment's calls. It keeps every tensor alive, so that no storage id is reused."""

    asynchronous = holds_references = True

    def __init__(self, device: torch.device) -> None:
        self._calls: list[Call] = []
        self._host_tensors: list[Tensor] = []  # which the segment copies to the device
        self._device = device

    def add_op(
        self, op: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> None:
        results = new_results(result, tensors_in((args, kwargs)))
        # Detached aliases keep their present shapes and storages, whatever happens later.
        args, kwargs, results = map_tensors(Tensor.detach, (args, kwargs, results))
        self._calls.append(Call(op, args, kwargs, results, writes))

    add_reference = add_op

    def add_torch_op(
        self, func: Any, args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> bool:
        if all(t.device == self._device for t in tensors_in((args, kwargs, result))):
            self.add_op(func, args, kwargs, result, writes)
        elif func is aten._to_copy.default and result.device == self._device:
            self._host_tensors.append(args[0])
        else:
            raise Unrecordable(f"a layer uses {func} on the host, or on another device")
        return True

    def finish(self, needed: Collection[Tensor]) -> "GraphSegment | None":
        calls = fusion.fused(self._calls, [*needed])
        if not calls and not self._host_tensors:
            return None
        try:
            return _untraced(GraphSegment, calls, needed, self._host_tensors, self._device)
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
            raise Unrecordable(f"the step cannot be captured ({reason})") from None


class GraphSegment:
    """Repeats its calls as one graph. In Triton's interpreter it makes them one by one."""

    def __init__(
        self,
        calls: Sequence[Call],
        needed: Collection[Tensor],
        host_tensors: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self.targets = [call.target for call in calls]
        made = {name for call in calls for name in call.makes}
        held = {storage_id(t): t.untyped_storage() for call in calls for t in call.inputs}
        self._storages = [storage for name, storage in held.items() if name not in made]
        self._host_tensors = host_tensors
        self._places = self._current_places()
        # The graph writes to these, so they must live as long as it does.
        self._outputs = [tensor.detach() for tensor in needed if storage_id(tensor) in made]
        run = functools.partial(_execute, calls, self._outputs)
        is_captured = device.type == "cuda" and calls
        self._run = Graph(run, device) if is_captured else functools.partial(_untraced, run)

    def moved(self) -> bool:
        return self._current_places() != self._places

    def __call__(self) -> None:
        self._run()

    def _current_places(self) -> list[int]:
        versions = [0 if t.is_inference() else version_of(t) for t in self._host_tensors]
        return [*map(torch.UntypedStorage.data_ptr, self._storages), *versions]


def _untraced(function: Callable[..., T], *args: Any) -> T:
    """Call it outside any trace, which counts a replay as the ops recorded before fusion."""

    def run() -> T:
        with context.use_backend("cuda"):
            return function(*args)

    return contextvars.Context().run(run)


def _execute(calls: Sequence[Call], outputs: Sequence[Tensor]) -> None:
    """Make the calls again, and write the new `outputs` over the recorded ones."""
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
    for output in outputs:
        output.copy_(current(output))


def _laid_out_as(old: Tensor, new: Tensor) -> Tensor:
    dense = old.is_contiguous() and new.is_contiguous()
    if (dense or old.stride() == new.stride()) and old.storage_offset() == new.storage_offset():
        return new
    buffer = old.new_empty(old.untyped_storage().nbytes() // old.itemsize)
    return buffer.as_strided(old.shape, old.stride(), old.storage_offset()).copy_(new)
