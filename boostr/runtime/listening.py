"""Intercepts what a step does while its Python runs: modules, boostr's ops, and torch ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from boostr.interrupts import interrupt_deferred
from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.registry import Op
from boostr.ops.torch_internals import ThreadDispatchMode, no_function_modes
from boostr.runtime import gates
from boostr.runtime.tape import storage_id

T = TypeVar("T")
aten = torch.ops.aten
_UNDECLARED_VIEWS = (aten._unsafe_view.default,)
_DEPENDS_ON_VALUES = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default

# These hand a tensor's values to Python without going through the dispatcher.
_ESCAPES = frozenset(
    getattr(Tensor, name)
    for name in (
        *("tolist", "numpy", "data_ptr", "storage", "untyped_storage", "apply_", "map_"),
        *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"),
    )
)


class Listener:
    """A subclass says what happens to each call. `obstacle` says why it cannot be replayed."""

    obstacle: str | None = None

    def __init__(self) -> None:
        self._hearing = ExitStack()

    def listen(self, step: Callable[..., T], inputs: Sequence[Tensor]) -> T:
        token = gates.handler.set(gates.handler.get())
        try:
            self._start()
            return step(*inputs)
        finally:
            self._hearing.close()
            gates.handler.reset(token)

    def stop(self) -> None:
        """Let the rest of the step run unobserved. Not to be called from inside a torch op."""
        self._hearing.close()
        gates.handler.set(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run the block as the code around `listen` would run."""
        self._hearing.close()
        yield
        self._start()

    def run_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def run_op(self, op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def run_torch_op(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run a torch op from outside boostr's ops. Views do not come here."""
        raise NotImplementedError

    # Kernels report through these three. A backend ignores the reports of another's kernels.
    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        """Note an encoded call to the CPU library, and the tensors that it points at."""

    def add_temporary(self, tensor: Tensor) -> None:
        """Note a tensor that a CPU kernel allocated for its output."""

    def add_write(self, tensor: Tensor) -> None:
        """Note that a kernel writes this argument in place."""

    def give_up(self, obstacle: str) -> None:
        """Let the step finish normally, and remember the first reason."""
        self.obstacle = self.obstacle or obstacle

    def _start(self) -> None:
        # torch pops and pushes modes in Python around every op. A KeyboardInterrupt between those
        # two lines would corrupt the thread's mode stack permanently.
        self._hearing.enter_context(interrupt_deferred())
        self._hearing.enter_context(_EscapeGuard(self))
        self._hearing.enter_context(_TorchOps(self))
        settings: dict[ContextVar[Any], object] = {
            context.recording: self,
            gates.handler: self.run_module,
        }
        for variable, value in settings.items():
            self._hearing.callback(variable.reset, variable.set(value))


class _EscapeGuard(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ESCAPES:
            self._listener.give_up(f"a layer reads a tensor in Python, with {func.__name__}")
        return func(*args, **(kwargs or {}))


class _TorchOps(ThreadDispatchMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        listener, kwargs = self._listener, kwargs or {}
        if listener.obstacle:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # where reshape, to and linear arrive undecomposed
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten._local_scalar_dense.default:
            listener.give_up("a layer reads a tensor in Python, with item, bool, int or float")
        elif foreign := [kind for kind in types if kind not in (Tensor, nn.Parameter)]:
            listener.give_up(f"a layer uses the tensor subclass {foreign[0].__name__}")
        elif not _is_view(func):
            with no_function_modes():
                return listener.run_torch_op(func, args, kwargs)
        return func(*args, **kwargs)


def obstacle_in(func: Any, args: Args) -> str | None:
    """Return why a torch op cannot be repeated without Python, if it cannot."""
    if func is aten.lift_fresh.default:
        return "a layer makes a tensor from values in Python"
    depends = any(tag in func.tags for tag in _DEPENDS_ON_VALUES)
    if func in _INDEXING:  # torch counts a mask's true values on the host, but not other indices
        depends = any(index.itemsize == 1 for index in tensors_in(args[1]))
    return f"a layer uses {func}, whose shape may depend on values" if depends else None


def written_by(func: Any, args: Args, kwargs: Kwargs) -> set[int]:
    """Return the storages that a torch op changes in place."""
    if func.namespace == "c10d":  # the collectives do not declare it
        return set(map(storage_id, tensors_in((args, kwargs))))
    schema = func._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    return set(map(storage_id, tensors_in(written)))


def _is_view(func: Any) -> bool:
    # `torch.tensor(...)` arrives as the view `lift_fresh`, but its values come from Python.
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return (is_view and func is not aten.lift_fresh.default) or func in _UNDECLARED_VIEWS
