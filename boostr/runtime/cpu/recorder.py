"""Records a segment as native calls. Ops report their own, and torch ops are lowered."""

import ctypes
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs
from boostr.ops.cpu import isa
from boostr.ops.cpu.library import Library, NativeCalls
from boostr.ops.registry import Op
from boostr.runtime.cpu import lowering
from boostr.runtime.tape import Tape, Unrecordable


def tapes() -> Callable[[], Tape]:
    choice = isa.chosen()
    if choice.library is None:
        raise Unrecordable(choice.reason)
    return functools.partial(NativeTape, choice.library)


class NativeTape(Tape):
    def __init__(self, library: Library) -> None:
        self.library = library
        self.calls: list[bytes] = []
        self._labels: list[str] = []  # the op behind each call, for profiles
        # Storages by address, not tensors: `.to()` gives a parameter another storage, and a call
        # must never point at freed memory.
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._temporaries: dict[int, torch.UntypedStorage] = {}

    def add_op(
        self, op: Op[..., Any], args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> None:
        self._label(op.name)

    def add_torch_op(
        self, func: Any, args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> bool:
        try:
            lowering.lower(self, func, args, kwargs, result)
        except (lowering.Unsupported, ValueError):  # the library refuses a call with ValueError
            del self.calls[len(self._labels) :]
            return False
        self._label(f"torch.{func.overloadpacket.__name__}")
        return True

    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        self.calls.append(call)
        for tensor in tensors:
            if tensor is not None:
                storage = tensor.untyped_storage()
                self._storages[storage.data_ptr()] = storage

    def add_temporary(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._temporaries[storage.data_ptr()] = storage

    def finish(self, needed: Collection[Tensor]) -> "NativeSegment | None":
        if not self.calls:
            return None
        for tensor in needed:
            self._temporaries.pop(tensor.untyped_storage().data_ptr(), None)
        ranges = [(start, start + held.nbytes()) for start, held in self._temporaries.items()]
        try:
            native = NativeCalls(self.library, b"".join(self.calls), ranges)
        except ValueError as error:
            raise Unrecordable(f"the native library refuses a call ({error})") from None
        kept = {at: held for at, held in self._storages.items() if at not in self._temporaries}
        return NativeSegment(native, kept, self._labels)

    def _label(self, name: str) -> None:
        self._labels += [name] * (len(self.calls) - len(self._labels))


class NativeSegment:
    """Repeats its ops in one native call."""

    def __init__(
        self, native: NativeCalls, storages: dict[int, torch.UntypedStorage], labels: list[str]
    ) -> None:
        self.native = native
        self.labels = labels  # the op behind each call
        self._storages, self._addresses = list(storages.values()), list(storages)

    def moved(self) -> bool:
        """Return whether a storage has new memory, as after `share_memory_` or a resize."""
        return list(map(torch.UntypedStorage.data_ptr, self._storages)) != self._addresses

    def __call__(self) -> None:
        if (profile := context.profiling.get()) is None:
            return self.native.run()
        seconds = (ctypes.c_double * len(self.labels))()
        self.native.run(seconds)
        for label, spent in zip(self.labels, seconds, strict=True):
            profile[label] += spent
