"""Watches one decode step run, so that a backend can write it down.

The registry reports ops, and a dispatch mode sees the torch ops between them. On meeting anything
that cannot be repeated the step simply finishes, and gets no plan.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from boostr.interrupts import interrupt_deferred
from boostr.ops import context

T = TypeVar("T")
aten = torch.ops.aten
_UNDECLARED_VIEWS = (aten._unsafe_view.default,)

# These take a tensor's values into Python without passing the dispatcher.
_ESCAPES = frozenset(
    getattr(Tensor, name)
    for name in (
        *("tolist", "numpy", "data_ptr", "storage", "untyped_storage", "apply_", "map_"),
        *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"),
    )
)


class Recording:
    """A backend's notes on a step."""

    obstacle: str | None = None

    def listen(self, step: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        # Torch pushes and pops modes in Python, around every op. An exception between two of those
        # lines would leave the thread's stack of modes wrong for good.
        with interrupt_deferred(), _EscapeGuard(self), _Listener(self):
            token = context.recording.set(self)
            try:
                return step(*inputs)
            finally:
                context.recording.reset(token)

    def run_op(self, op: Any, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        """Run an op without watching the torch ops inside it."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return run()

    def add_torch_op(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """One that has just run, and is no view."""
        raise NotImplementedError

    # Kernels report through these three. A backend ignores the reports of another's kernels.
    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        """Note an encoded call to the CPU library, and the tensors that it points at."""

    def add_temporary(self, tensor: Tensor) -> None:
        """Note a tensor that a CPU kernel allocated for its output."""

    def add_write(self, tensor: Tensor) -> None:
        """Note an argument that a CUDA kernel writes in place."""

    def give_up(self, obstacle: str) -> None:
        """Let the step finish op by op, and remember why."""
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


class _Listener(TorchDispatchMode):
    def __init__(self, tape: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    # The base class also sets process-wide flags here, which concurrent recordings would garble.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch imports its compiler here, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if tape.obstacle:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # which hands over reshape, to and linear whole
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
            with torch._C.DisableTorchFunction():
                tape.add_torch_op(func, args, kwargs, result)
        return result


def _is_view(func: Any) -> bool:
    # `lift_fresh` is how `torch.tensor(...)` arrives: its values come from Python.
    return (func.is_view and func is not aten.lift_fresh.default) or func in _UNDECLARED_VIEWS
