"""The ops and torch ops of one decode step, with the tensors that pass between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.runtime.recording import Recording

T = TypeVar("T")
aten = torch.ops.aten
_WAITING = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output


def key(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return int(tensor.untyped_storage()._cdata)


@dataclass(eq=False)
class Call:
    target: Any  # an Op, or a torch op
    args: Args
    kwargs: Kwargs
    results: list[Tensor]  # the new ones; not those that are arguments, changed in place
    writes: set[int] = field(default_factory=set)  # the keys of those

    def __post_init__(self) -> None:
        self.inputs = tensors_in((self.args, self.kwargs))
        self.reads, self.makes = list(map(key, self.inputs)), list(map(key, self.results))


def mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """With every tensor inside changed. torch's `tree_map` would be a fifth of a recording."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [mapped(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has the former
    return value


def new_results(result: object, inputs: list[Tensor]) -> list[Tensor]:
    given = set(map(key, inputs))
    return [tensor for tensor in tensors_in([result]) if key(tensor) not in given]


class Tape(Recording):
    """It keeps every tensor alive, so that no key is used twice."""

    def __init__(self, device: torch.device) -> None:
        self.calls: list[Call] = []
        self.host_tensors: list[Tensor] = []  # whose copies on the device the plan keeps
        self._device = device
        self._writes: set[int] | None = None  # of the op that is running

    def run_op(self, op: Any, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        if self._writes is not None:  # a kernel's own call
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
            self._writes.add(key(tensor))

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
            self._add(func, args, kwargs, result, set(map(key, tensors_in(written))))

    def _add(self, target: Any, args: Args, kwargs: Kwargs, result: Any, writes: set[int]) -> None:
        results = new_results(result, tensors_in((args, kwargs)))
        # Aliases, whose shapes and storages stay as they are now.
        args, kwargs, results = mapped(Tensor.detach, (args, kwargs, results))
        self.calls.append(Call(target, args, kwargs, results, writes))
