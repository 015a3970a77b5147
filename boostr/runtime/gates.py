"""Lets a recording or a replay decide how a module is called, on its own thread only."""

import functools
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from boostr.ops.arguments import Args, Kwargs
from boostr.ops.torch_internals import CALL_OVERRIDE, call_module

Handler = Callable[[nn.Module, Args, Kwargs], Any]

handler: ContextVar[Handler | None] = ContextVar("boostr.gates", default=None)

_lock = threading.Lock()
_gated: dict[nn.Module, Callable[..., Any] | None] = {}  # with what `module.compile()` had set
_users = 0  # the gates stay until no thread needs any, so that none takes away another's


class Gates:
    """Inside this `with` block, calls of the `modules` go to the current `handler`, if any."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = modules

    def __enter__(self) -> None:
        global _users
        with _lock:
            _users += 1
            for module in self._modules:
                if module not in _gated:
                    own = module.__dict__
                    _gated[module] = own.get(CALL_OVERRIDE)
                    own[CALL_OVERRIDE] = functools.partial(_gate, module)

    def __exit__(self, *error: object) -> None:
        global _users
        with _lock:
            _users -= 1
            while _gated and not _users:
                module, compiled = _gated.popitem()
                if compiled is None:
                    del module.__dict__[CALL_OVERRIDE]
                else:
                    module.__dict__[CALL_OVERRIDE] = compiled


def is_compiled(module: nn.Module) -> bool:
    """Return whether `compile()` was called on a module that now has a gate."""
    return _gated.get(module) is not None


def call_plainly(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """Call a module as if it had no gate."""
    if (compiled := _gated.get(module)) is None:
        return call_module(module, args, kwargs)
    return compiled(*args, **kwargs)


def _gate(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call_module(module, args, kwargs)
    return (handler.get() or call_plainly)(module, args, kwargs)
