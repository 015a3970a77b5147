"""The requested backend, and any traces, profile or recording, for each thread and task."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from boostr.ops.torch_internals import current_autograd_node

if TYPE_CHECKING:
    from boostr.runtime.listening import Listener

REFERENCE = "reference"
known_backends = {REFERENCE, "cpu", "cuda"}

T = TypeVar("T")
Calls = Counter[tuple[str, str]]

recording: ContextVar["Listener | None"] = ContextVar("boostr.recording", default=None)
profiling: ContextVar[defaultdict[str, float] | None] = ContextVar("boostr.profile", default=None)
_backend: ContextVar[str | None] = ContextVar("boostr.backend", default=None)
_traces: ContextVar[tuple[Calls, ...]] = ContextVar("boostr.traces", default=())
_FORWARD_BACKEND = "boostr.backend"  # a key in an autograd node's metadata


class _Setting(AbstractContextManager[T]):
    """Sets a context variable inside a `with` block. It can be entered any number of times."""

    def __init__(self, variable: ContextVar[Any], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> T:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block's ops on this backend's kernels, or on their references where none applies.

    `name` is "reference", "cpu", "cuda" or a backend of your own, and any other raises ValueError.
    The choice belongs to the current thread or asyncio task.
    """
    with _Setting(_backend, _known(name, "backend")):
        yield


@contextmanager
def trace() -> Iterator[Calls]:
    """Yield a Counter of the block's calls by (op name, backend name), including replayed ones."""
    calls: Calls = Counter()
    with _Setting(_traces, (*_traces.get(), calls)):
        yield calls


def untraced() -> AbstractContextManager[object]:
    """Hide the block's calls from the traces around it."""
    return _Setting(_traces, ())


def profile() -> AbstractContextManager[defaultdict[str, float]]:
    """Add up the seconds that the block spends in each op's kernels, including replayed ones."""
    return _Setting(profiling, defaultdict(float))


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with activation checkpointing, and recompute it on the same backend."""
    if torch.compiler.is_compiling():  # compiled code runs references and cannot read a ContextVar
        return checkpoint(function, *args, use_reentrant=False)
    contexts = nullcontext(), _Setting(_backend, _backend.get())
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts)


def count(op: str, backend: str) -> None:
    for calls in _traces.get():
        calls[op, backend] += 1


def count_all(replayed: Calls) -> None:
    for calls in _traces.get():
        calls.update(replayed)


def requested_backend() -> str | None:
    """Return the backend that was asked for, or None if the registry is free to choose."""
    node: Any = current_autograd_node()
    if node is not None and _FORWARD_BACKEND in node.metadata:
        return node.metadata[_FORWARD_BACKEND]  # type: ignore[no-any-return]
    if name := _backend.get():
        return name
    name = os.environ.get("BOOSTR_BACKEND")
    return _known(name, "BOOSTR_BACKEND") if name else None


def pin_backward(outputs: Iterable[Tensor], inputs: Iterable[Tensor], name: str | None) -> None:
    """Make the ops in a kernel's backward pass use the backend `name`, as its forward did."""
    seen = {None, *(tensor.grad_fn for tensor in inputs)}
    nodes = [tensor.grad_fn for tensor in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            node.metadata[_FORWARD_BACKEND] = name  # type: ignore[index]
            nodes.extend(earlier for earlier, _ in node.next_functions)


def _known(name: str, what: str) -> str:
    if name not in known_backends:
        raise ValueError(f"unknown {what} {name!r}: use one of {', '.join(sorted(known_backends))}")
    return name
