"""Finds the modules that run a user's Python, as opposed to only boostr's and torch's.

Shortcuts that skip a layer's Python, or assume how it treats padding, are unsafe for those modules.
"""

import functools
from collections.abc import Callable, Iterator

from torch import nn
from torch.nn.modules import module as torch_module

from boostr.ops.registry import Op, all_ops

GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
_LIBRARIES = "boostr", "torch", "peft", "builtins", "abc", "typing"


def foreign_modules(model: nn.Module, opt_in: str) -> Iterator[str]:
    """Yield the paths of modules that run a user's code and do not set the attribute `opt_in`.

    A user's code is a class of their own, a patched method, or a function stored on a layer. The
    model's own `forward` does not count, since it runs around the layers.
    """
    by_class: Callable[..., bool] = functools.cache(_class_is_foreign)
    for path, module in model.named_modules():
        own = vars(module)
        if own.get(opt_in, getattr(type(module), opt_in, False)):
            continue
        exempt = () if path else ("forward",)
        given = (value for name, value in own.items() if callable(value) and name not in exempt)
        if by_class(type(module), exempt) or any(map(is_foreign, given)):
            yield path


def has_users_code(model: nn.Module) -> bool:
    """Return whether a pass may run a hook, a layer, an op or a kernel that is not boostr's."""
    layers = (module for module in model.modules() if module is not model)
    kernels = (kernel for op in all_ops.values() for kernel in op.kernels)
    return (
        any(GLOBAL_HOOKS)
        or any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        or any(is_foreign(kernel.run.function) for kernel in kernels)
        or next(foreign_modules(model, "replayable"), None) is not None
    )


def is_foreign(function: Callable[..., object]) -> bool:
    """Return whether `function` was defined outside boostr and the libraries that it knows."""
    function = getattr(function, "__func__", function)
    if isinstance(function, Op):
        return is_foreign(function.reference)
    if isinstance(function, functools.partial):
        return is_foreign(function.func)
    # Not `__module__`, which `functools.wraps` copies from the function that a patch replaces.
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def _class_is_foreign(kind: type, exempt: tuple[str, ...]) -> bool:
    methods = (
        value
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, value in vars(base).items()
        if callable(value) and name not in (*exempt, "__init__") and not isinstance(value, type)
    )
    return any(map(is_foreign, methods))
