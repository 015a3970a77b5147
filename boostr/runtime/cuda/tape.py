"""The ops and torch ops of one decode step, with the tensors that pass between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, map_tensors, tensors_in
from boostr.runtime.recording import Recording

T = TypeVar("T")
aten = torch.ops.aten
_WAITING = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output


def storage_id(tensor: Tensor) -> int:
    """Return a number that is the same for all views of a tensor."""
    return id(tensor.untyped_storage())  # torch keeps that object for as long as the storage lives


@dataclass(eq=False)
class Call:
    target: Any  # an Op, or a torch op
    args: Args
    kwargs: Kwargs
    results: list[Tensor]  # only new tensors, not arguments that were changed in place
    writes: set[int] = field(default_factory=set)  # the storages that are changed in place

    def __post_init__(self) -> None:
        self.inputs = tensors_in((self.args, self.kwargs))
        self.reads, self.makes = (
            list(map(storage_id, self.inputs)),
            list(map(storage_id, self.results)),
        )


def new_results(result: object, inputs: list[Tensor]) -> list[Tensor]:
    given = set(map(storage_id, inputs))
    return [tensor for tensor in tensors_in([result]) if storage_id(tensor) not in given]


class Tape(Recording):
    """Collects a step's calls. It keeps every tensor alive, so that no storage id is reused."""

    def __init__(self, device: torch.device) -> None:
        self.calls: list[Call] = []
        self.host_tensors: list[Tensor] = []  # which the step copies to the device
        self._device = device
        self._writes: set[int] | None = None  # of the op that is running, if any

    def run_op(self, op: Any, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        if self._writes is not None:  # this op was called by another's kernel
            return run()

        def run_and_note() -> T:
            self._writes = writes = set[int]()
            try:
                result = run()
            finally:
                self._writes = None
            self._add(op, args, kwargs, result, writes)
            return result

        return super().run_op(op, args, kwargs, run_and_note)

    def add_write(self, tensor: Tensor) -> None:
        if self._writes is not None:
            self._writes.add(storage_id(tensor))

    def add_torch_op(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs = tensors_in((args, kwargs))
        elsewhere = any(t.device != self._device for t in (*inputs, *tensors_in([result])))
        if func is aten._to_copy.default and elsewhere and result.device == self._device:
            self.host_tensors.append(args[0])
        elif elsewhere or func is aten.lift_fresh.default:
            self.give_up(f"a layer uses {func} on the host, or on another device")
        elif any(tag in func.tags for tag in _WAITING):
            self.give_up(f"a layer uses {func}, which waits for the device")
        elif torch.Tag.inplace_view not in func.tags:
            schema = func._schema.arguments
            named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
            written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
            self._add(func, args, kwargs, result, set(map(storage_id, tensors_in(written))))

    def _add(self, target: Any, args: Args, kwargs: Kwargs, result: Any, writes: set[int]) -> None:
        results = new_results(result, tensors_in((args, kwargs)))
        # Detached aliases keep their present shapes and storages, whatever happens later.
        args, kwargs, results = map_tensors(Tensor.detach, (args, kwargs, results))
        self.calls.append(Call(target, args, kwargs, results, writes))
