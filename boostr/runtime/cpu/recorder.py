"""Records a decode step as native calls. Ops report their own, and torch ops are lowered."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.cpu import isa
from boostr.ops.cpu.library import Library, NativeCalls
from boostr.runtime.cpu import lowering
from boostr.runtime.recording import Recording
from boostr.runtime.replay import StepFunction, Tensors

T = TypeVar("T")


def record(step: StepFunction, inputs: Tensors) -> tuple[Tensors, "NativeStep | str"]:
    """Run the step. Return its outputs, and its recording or the reason why there is none."""
    choice = isa.chosen()
    if choice.library is None:
        return step(*inputs), choice.reason
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
    tape = Tape(choice.library)
    outputs = tape.listen(step, inputs)
    if tape.obstacle:
        return outputs, tape.obstacle
    copies = tuple(output.clone() for output in outputs)  # replays overwrite the originals
    try:
        return copies, tape.finish(inputs, outputs)
    except ValueError as error:
        return copies, f"the native library refuses a call ({error})"


class Tape(Recording):
    """Collects the native calls of a step while it runs."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.label = ""  # of the op being run, for profiles
        self.calls: list[bytes] = []
        self._labels: list[str] = []
        # Storages by address, not tensors: `.to()` gives a parameter another storage, and a call
        # must never point at freed memory.
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._temporaries: dict[int, torch.UntypedStorage] = {}

    def run_op(self, op: Any, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        self.label = op.name
        return super().run_op(op, args, kwargs, run)

    def add_torch_op(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            lowering.lower(self, func, args, kwargs, result)
        except (lowering.Unsupported, ValueError):  # the library refuses a call with ValueError
            self.give_up(f"a layer uses {func} in a way that has no native form")

    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        self.calls.append(call)
        self._labels.append(self.label)
        for tensor in tensors:
            if tensor is not None:
                storage = tensor.untyped_storage()
                self._storages[storage.data_ptr()] = storage

    def add_temporary(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._temporaries[storage.data_ptr()] = storage

    def finish(self, inputs: Tensors, outputs: Tensors) -> "NativeStep":
        for output in outputs:
            self._temporaries.pop(output.untyped_storage().data_ptr(), None)
        ranges = [(start, start + held.nbytes()) for start, held in self._temporaries.items()]
        native = NativeCalls(self.library, b"".join(self.calls), ranges)
        kept = {at: held for at, held in self._storages.items() if at not in self._temporaries}
        return NativeStep(native, inputs, outputs, kept, self._labels)


class NativeStep:
    """Repeats a step on new inputs, in one native call."""

    asynchronous = False

    def __init__(
        self,
        native: NativeCalls,
        inputs: Tensors,
        outputs: Tensors,
        storages: dict[int, torch.UntypedStorage],
        labels: list[str],
    ) -> None:
        self.native = native
        self.labels = labels  # the op behind each call
        self._inputs, self._outputs = inputs, outputs
        self._storages, self._addresses = list(storages.values()), list(storages)

    def moved(self) -> bool:
        """Return whether a storage has new memory, as after `share_memory_` or a resize."""
        return list(map(torch.UntypedStorage.data_ptr, self._storages)) != self._addresses

    def __call__(self, inputs: Tensors) -> Tensors:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        if (profile := context.profiling.get()) is None:
            self.native.run()
        else:
            seconds = (ctypes.c_double * len(self.labels))()
            self.native.run(seconds)
            for label, spent in zip(self.labels, seconds, strict=True):
                profile[label] += spent
        return tuple(map(_copied, self._outputs))


def _copied(output: Tensor) -> Tensor:
    """Copy on this thread. `clone` would wait for torch's threads, which a busy machine delays."""
    if not output.is_contiguous():
        return output.clone()
    copy = torch.empty_like(output)
    ctypes.memmove(copy.data_ptr(), output.data_ptr(), output.nbytes)
    return copy
