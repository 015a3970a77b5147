"""Observes one decode step as it runs, so that a backend can record it.

The registry reports boostr's ops, and a dispatch mode sees the torch ops between them. If the step
does anything that cannot be replayed, it still finishes normally, but nothing is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from boostr.interrupts import interrupt_deferred
from boostr.ops import context
from boostr.ops.torch_internals import ThreadDispatchMode, no_dispatch_modes, no_function_modes

T = TypeVar("T")
aten = torch.ops.aten
_UNDECLARED_VIEWS = (aten._unsafe_view.default,)

# These hand a tensor's values to Python without going through the dispatcher.
_ESCAPES = frozenset(
    getattr(Tensor, name)
    for name in (
        *("tolist", "numpy", "data_ptr", "storage", "untyped_storage", "apply_", "map_"),
        *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"),
    )
)


class Recording:
    """What a backend records of one step. `obstacle` says why it cannot be replayed, if so."""

    obstacle: str | None = None

    def listen(self, step: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        # torch pops and pushes modes in Python around every op. A KeyboardInterrupt between those
        # two lines would corrupt the thread's mode stack permanently.
        with interrupt_deferred(), _EscapeGuard(self), _Listener(self):
            token = context.recording.set(self)
            try:
                return step(*inputs)
            finally:
                context.recording.reset(token)

    def run_op(self, op: Any, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        """Run an op without recording the torch ops inside it."""
        with no_function_modes(), no_dispatch_modes():
            return run()

    def add_torch_op(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record a torch op that has just run. Views are not reported."""
        raise NotImplementedError

    # Kernels report through these three. A backend ignores the reports of another's kernels.
    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        """Record an encoded call to the CPU library, and the tensors that it points at."""

    def add_temporary(self, tensor: Tensor) -> None:
        """Record a tensor that a CPU kernel allocated for its output."""

    def add_write(self, tensor: Tensor) -> None:
        """Record that a kernel writes this argument in place."""

    def give_up(self, obstacle: str) -> None:
        """Stop recording, let the step finish, and remember the first reason."""
        self.obstacle = self.obstacle or obstacle


class _EscapeGuard(TorchFunctionMode):
    def __init__(self, tape: Recording) -> None:
        self._tape = tape

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ESCAPES:
            self._tape.give_up(f"a layer reads a tensor in Python, with {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Listener(ThreadDispatchMode):
    def __init__(self, tape: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if tape.obstacle:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # where reshape, to and linear arrive undecomposed
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            tape.give_up("a layer reads a tensor in Python, with item, bool, int or float")
        elif foreign := [kind for kind in types if kind not in (Tensor, nn.Parameter)]:
            tape.give_up(f"a layer uses the tensor subclass {foreign[0].__name__}")
        elif not _is_view(func):
            with no_function_modes():
                tape.add_torch_op(func, args, kwargs, result)
        return result


def _is_view(func: Any) -> bool:
    # `torch.tensor(...)` arrives as the view `lift_fresh`, but its values come from Python.
    return (func.is_view and func is not aten.lift_fresh.default) or func in _UNDECLARED_VIEWS
