"""Tells the modules that run a user's Python from those that run only boostr's and torch's.

Shortcuts that skip a layer's Python, or rely on how it treats pads, are safe only for the latter.
"""

import functools
from collections.abc import Callable, Iterator

from torch import nn

_LIBRARIES = "boostr", "torch", "peft", "builtins", "abc", "typing"


def foreign_modules(model: nn.Module, opt_in: str) -> Iterator[str]:
    """The paths of those that run a user's code, unless they set the attribute `opt_in` to True.

    That is a class of the user's, a patched method, or a function that a layer was given. The
    model's own `forward` does not count, since it runs around its layers.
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


def is_foreign(function: Callable[..., object]) -> bool:
    function = getattr(function, "__func__", function)
    if isinstance(function, functools.partial):
        return is_foreign(function.func)
    # Its globals, since `functools.wraps` gives a patch the `__module__` of what it replaces.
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
