"""The private APIs of torch's compiler that boostr uses, as in `ops/torch_internals.py`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "is_fake"]

_Key = torch._C.DispatchKey
_AUTOGRAD_KEYS = _Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView


def _tracer() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def is_tracing() -> bool:
    """Return whether this thread is compiling. The public flag is shared by all threads."""
    return _tracer() is not None


def allows_graph_breaks() -> bool:
    return not (_tracer().one_graph or _tracer().error_on_graph_break)


def is_transformed() -> bool:
    """Return whether a `torch.func` transform or forward-mode autograd must see torch ops."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def guard_on(function: Callable[[], object]) -> None:
    """Compile again when a module's function gives another result, as for torch's own settings.

    Dynamo guards only on what it traces, and it cannot trace the read of a context variable.
    """
    source = AttrSource(_tracer().import_source(function.__module__), function.__name__)
    install_guard(CallFunctionNoArgsSource(source).make_guard(GuardBuilder.EQUALS_MATCH))


def example_of(size: Any) -> int | None:
    """Return a symbolic size's value in the traced call, without specialising the graph to it.

    A size that depends on a tensor's values has none.
    """
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


@contextmanager
def aside_from_the_trace() -> Iterator[FakeTensorMode]:
    """Suspend the trace, and give a mode for fake tensors that has nothing to do with it."""
    with _disable_current_modes(), torch.inference_mode(False), autograd_restored():
        yield FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


@contextmanager
def reading_values(tensor: Tensor) -> Iterator[None]:
    """Let a reference call `item()` on the trace's fake tensors, and forget the results."""
    assert isinstance(tensor, FakeTensor)
    mode = tensor.fake_mode
    assert mode.shape_env is not None
    earlier = mode.allow_scalar_outputs, mode.allow_non_fake_inputs
    mode.allow_scalar_outputs = mode.allow_non_fake_inputs = True
    try:
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        mode.allow_scalar_outputs, mode.allow_non_fake_inputs = earlier


@contextmanager
def autograd_restored() -> Iterator[None]:
    """Let autograd record inside a library op, where the dispatcher has switched it off."""
    with ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
