"""What the caller has asked of the registry, per thread and per asyncio task."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING:
    from boostr.runtime.recording import Recording

REFERENCE = "reference"
known_backends = {REFERENCE, "cpu", "cuda"}

Calls = Counter[tuple[str, str]]

recording: ContextVar["Recording | None"] = ContextVar("boostr.recording", default=None)
profiling: ContextVar[defaultdict[str, float] | None] = ContextVar("boostr.profile", default=None)
_backend: ContextVar[str | None] = ContextVar("boostr.backend", default=None)
_traces: ContextVar[tuple[Calls, ...]] = ContextVar("boostr.traces", default=())
_FORWARD_BACKEND = "boostr.backend"  # a key in an autograd node's metadata


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run ops on this backend's kernels where one applies, and on the references elsewhere."""
    token = _backend.set(_known(name, "backend"))
    try:
        yield
    finally:
        _backend.reset(token)


def same_backend() -> AbstractContextManager[None]:
    """A block, for later and any number of times, in which the present request holds again."""
    return _Requesting(_backend.get())


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Keeps only the arguments, and runs it again for its gradients, on the same backend."""
    if torch.compiler.is_compiling():  # which takes the references, and traces no context variable
        return checkpoint(function, *args, use_reentrant=False)
    contexts = nullcontext(), same_backend()
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts)


class _Requesting(AbstractContextManager[None]):
    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._token = _backend.set(self._name)

    def __exit__(self, *error: object) -> None:
        _backend.reset(self._token)


@contextmanager
def trace() -> Iterator[Calls]:
    """Count the calls made inside the block by (op name, backend name), replayed ones included."""
    calls: Calls = Counter()
    token = _traces.set((*_traces.get(), calls))
    try:
        yield calls
    finally:
        _traces.reset(token)


@contextmanager
def profile() -> Iterator[defaultdict[str, float]]:
    """Add up the seconds that the block spends in each op's kernels, replayed ones included."""
    seconds: defaultdict[str, float] = defaultdict(float)
    token = profiling.set(seconds)
    try:
        yield seconds
    finally:
        profiling.reset(token)


def count(op: str, backend: str) -> None:
    for calls in _traces.get():
        calls[op, backend] += 1


def count_all(replayed: Calls) -> None:
    for calls in _traces.get():
        calls.update(replayed)


def requested_backend() -> str | None:
    """The backend that was asked for, or None to take the best."""
    node: Any = torch._C._current_autograd_node()
    if node is not None and _FORWARD_BACKEND in node.metadata:
        return node.metadata[_FORWARD_BACKEND]  # type: ignore[no-any-return]
    if name := _backend.get():
        return name
    name = os.environ.get("BOOSTR_BACKEND")
    return _known(name, "BOOSTR_BACKEND") if name else None


def pin_backward(outputs: Iterable[Tensor], inputs: Iterable[Tensor], name: str | None) -> None:
    """Have the ops that a kernel's backward calls see the request that its forward saw."""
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
