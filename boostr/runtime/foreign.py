"""Finds the modules that run a user's Python, as opposed to only boostr's and torch's.

Shortcuts that skip a layer's Python, or assume how it treats padding, are unsafe for those modules.
"""

import functools
from collections.abc import Callable, Iterator

from torch import nn

from boostr import ops
from boostr.ops.registry import Op, all_ops
from boostr.ops.torch_internals import CALL_OVERRIDE, GLOBAL_HOOKS

_LIBRARIES = "boostr", "torch", "peft", "builtins", "abc", "typing"
OP_NAMES = [name for name, value in vars(ops).items() if isinstance(value, Op)]


def foreign_modules(model: nn.Module, opt_in: str) -> Iterator[str]:
    """Yield the paths of modules that run a user's code and do not set the attribute `opt_in`.

    A user's code is a class of their own, a patched method, or a function stored on a layer. The
    model's own `forward` does not count, since it runs around the layers.
    """
    by_class: Callable[..., bool] = functools.cache(_class_is_foreign)
    for path, module in model.named_modules():
        exempt = () if path else ("forward",)
        if not _flag(module, opt_in) and (
            by_class(type(module), exempt) or any(map(is_foreign, _functions_of(module, exempt)))
        ):
            yield path


def has_users_code(model: nn.Module) -> bool:
    """Return whether a pass may run a hook, a layer, an op or a kernel that is not boostr's."""
    layers = [module for module in model.modules() if module is not model]
    built_in = (op for op in all_ops.values() if not is_foreign(op))
    return (
        any(GLOBAL_HOOKS)
        or patched_op() is not None
        or any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        or any(is_foreign(kernel.run.function) for op in built_in for kernel in op.kernels)
        or any(_flag(layer, "replayable") is False for layer in layers)
        or is_foreign(nn.Module.__call__)
        or next(foreign_modules(model, "replayable"), None) is not None
    )


class UsersLayers:
    """The modules whose own Python must run on every step. It remembers its verdicts on classes."""

    def __init__(self) -> None:
        self._by_class: Callable[..., bool] = functools.cache(_class_is_foreign)

    def __contains__(self, module: nn.Module) -> bool:
        if (replayable := _flag(module, "replayable")) is not None:
            return not replayable
        # A user's op is called on every step by itself, so the layer that holds it can be replayed.
        functions = (f for f in _functions_of(module, ()) if not isinstance(f, Op))
        return (
            self._by_class(type(module), ())
            or any(map(is_foreign, functions))
            or "_orig_mod" in module._modules  # from torch.compile
        )

    def has_class(self, kind: type) -> bool:
        """Return whether this is a user's class that does not say that it can be replayed."""
        return not getattr(kind, "replayable", False) and self._by_class(kind, ())


def patched_op() -> str | None:
    """Return the name of an op in `boostr.ops` that a plain function has replaced."""
    return next((name for name in OP_NAMES if not isinstance(getattr(ops, name), Op)), None)


def overrides_call(module: nn.Module) -> bool:
    """Return whether a user's code runs around the module's call, where no gate can see it."""
    methods = type(module).__call__, module._call_impl
    return any(map(is_foreign, methods)) and not _flag(module, "replayable")


def overridden_method(model: nn.Module) -> str | None:
    """Return the name of a library's method that a user has replaced on the model itself.

    `forward` does not count, since it runs around the step.
    """
    kinds = type(model).__mro__[: type(model).__mro__.index(nn.Module)]
    libraries = (kind for kind in kinds if kind.__module__.partition(".")[0] in _LIBRARIES)
    names = {name for kind in libraries for name, value in vars(kind).items() if callable(value)}
    if _flag(model, "replayable"):
        return None
    methods = sorted(names - {"forward", "__init__"})
    return next((name for name in methods if is_foreign(getattr(model, name))), None)


def is_foreign(function: Callable[..., object]) -> bool:
    """Return whether `function` was defined outside boostr and the libraries that it knows."""
    function = getattr(function, "__func__", function)
    if isinstance(function, Op):
        return is_foreign(function.reference)
    if isinstance(function, functools.partial):
        return is_foreign(function.func)
    if (wrapped := getattr(function, "__wrapped__", None)) is not None and is_foreign(wrapped):
        return True  # under a decorator such as `torch.no_grad()`
    # Not `__module__`, which `functools.wraps` copies from the function that a patch replaces.
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def _flag(module: nn.Module, name: str) -> object:
    return vars(module).get(name, getattr(type(module), name, None))


def _functions_of(module: nn.Module, exempt: tuple[str, ...]) -> list[Callable[..., object]]:
    own = vars(module).copy()  # another thread's recording may add an attribute meanwhile
    return [v for name, v in own.items() if callable(v) and name not in (*exempt, CALL_OVERRIDE)]


def _class_is_foreign(kind: type, exempt: tuple[str, ...]) -> bool:
    methods = (
        value
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, value in vars(base).items()
        if callable(value) and name not in (*exempt, "__init__") and not isinstance(value, type)
    )
    return any(map(is_foreign, methods))
