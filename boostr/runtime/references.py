"""Runs an op's reference, and finds out whether a CUDA graph could hold what it does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from boostr.ops import context
from boostr.ops import torch_internals as internals
from boostr.ops.arguments import Args, Kwargs, for_graph, tensors_in
from boostr.ops.registry import Op
from boostr.runtime.listening import Listener, obstacle_in, written_by
from boostr.runtime.tape import storage_id


class ReferenceRun(Listener):
    """It has an `obstacle` if the reference needs the host, or calls a user's kernel."""

    def __init__(self, op: Op[..., Any], args: Args, kwargs: Kwargs) -> None:
        super().__init__()
        self.calls: context.Calls = Counter({(op.name, context.REFERENCE): 1})
        self.writes: set[int] = set()  # the storages that it changed in place
        self._is_in_kernel, given = False, tensors_in((args, kwargs))
        self._devices = {tensor.device for tensor in given[:1]}
        with _for_graph(True):
            self.result = self.listen(lambda: op.run(None, args, kwargs), ())
        self.writes &= set(map(storage_id, given))

    def run_op(self, op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with internals.no_function_modes(), internals.no_dispatch_modes():
            with _for_graph(False):  # or a kernel's self-test would be skipped
                kernel = op.kernel_for(args, kwargs, tensors_in((args, kwargs)), False)
            self.calls[op.name, context.REFERENCE if kernel is None else kernel.backend] += 1
            if kernel is not None:
                if not kernel.replayable:
                    self.give_up(f"{op.name} runs a user's kernel")
                self._is_in_kernel, was_in_kernel = True, self._is_in_kernel
                try:
                    return op.run(kernel, args, kwargs)
                finally:
                    self._is_in_kernel = was_in_kernel
        if self._is_in_kernel:  # where its torch ops cannot be seen
            self.give_up(f"a kernel calls the reference of {op.name}")
        return op.run(None, args, kwargs)

    def run_torch_op(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if obstacle := obstacle_in(func, args):
            self.give_up(obstacle)
        # Only the first result counts, since torch's attention also returns a seed on the host.
        tensors = *tensors_in((args, kwargs)), *tensors_in((result,))[:1]
        if any(tensor.device not in self._devices for tensor in tensors):
            self.give_up(f"{func} uses another device")
        self.writes |= written_by(func, args, kwargs)
        return result

    def add_write(self, tensor: Tensor) -> None:
        with internals.no_function_modes():  # or this would count as the reference's doing
            self.writes.add(storage_id(tensor))


@contextmanager
def _for_graph(value: bool) -> Iterator[None]:
    token = for_graph.set(value)
    try:
        yield
    finally:
        for_graph.reset(token)
