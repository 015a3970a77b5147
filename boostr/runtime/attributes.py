"""Which attributes of a module matter to a recording, and a count of the edits to them.

Comparing every attribute of a small model takes a fifth of a decode step, since the weights have
pushed them all out of the processor's caches. So boostr's layers report when they are edited.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

from boostr.ops.torch_internals import CALL_OVERRIDE

_STRUCTURE = frozenset({"training", "_parameters", "_buffers", "_modules"})
_BOOKKEEPING = vars(nn.Module()).keys() - _STRUCTURE | {CALL_OVERRIDE}
_EDITING = (
    *("__setattr__", "__delattr__", "add_module", "register_parameter", "register_buffer"),
    "_apply",  # behind `.to()`; its first argument is a function, which is no attribute's name
)

_edits = 0
# Weak, since a class that is made at run time, as by `parametrize`, can refer to a layer.
_names: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def edits() -> tuple[int, int]:
    """Return a value that changes when a reporting layer is edited, or any hook is registered."""
    return _edits, RemovableHandle.next_id


def reports_edits(kind: type) -> bool:
    """Make a class of boostr's own report edits, and return True. Other classes are left alone."""
    if is_ours := kind.__module__.partition(".")[0] == "boostr":
        _add_reports(kind)
    return is_ours


class Relevant:
    """The `names` of a module's own attributes that a recording depends on.

    Users' code runs on every step, so it may keep what it likes in its own layers, and in new
    attributes of boostr's. Of a user's layer, it only matters that its Python still has to run.
    With `is_exposed`, a user's `replayable` layer can reach the module, and read any attribute.
    """

    def __init__(
        self, kind: type, own: Mapping[str, Any], is_users: bool, is_exposed: bool = False
    ) -> None:
        self.own, self._kind, self._is_users, self._is_exposed = own, kind, is_users, is_exposed
        self.size = len(own) - (CALL_OVERRIDE in own)
        self.names = self._current()

    def are_the_same(self) -> bool:
        """Return whether any attributes that have come or gone are ones that do not matter."""
        size = len(self.own) - (CALL_OVERRIDE in self.own)
        if size != self.size and self._current() != self.names:
            return False
        self.size = size
        return True

    def _current(self) -> set[str]:
        own = dict(self.own)
        names = own.keys() - _BOOKKEEPING - set(getattr(self._kind, "_unwatched", ()))
        if self._is_users:
            return {name for name in names if callable(own[name]) or name == "replayable"}
        if self._is_exposed:
            return names
        read = _names_in(self._kind)
        return {name for name in names if name in read or _may_be_a_part(own[name])}


def _may_be_a_part(value: object) -> bool:
    """An optional part, such as a norm, can be set under a name that the code only computes."""
    return value is None or callable(value) or isinstance(value, nn.Parameter)


@functools.cache
def _add_reports(kind: type) -> None:
    for name in _EDITING:
        setattr(kind, name, _reporting(getattr(kind, name), _names_in(kind)))


def _reporting(edit: Callable[..., Any], read: frozenset[str]) -> Callable[..., Any]:
    @functools.wraps(edit)  # torch looks at the signature of `register_buffer`
    def reporting(module: nn.Module, /, name: Any, *value: Any, **options: Any) -> Any:
        global _edits
        is_users_own = (
            name not in read
            and name in module.__dict__
            and not any(map(_may_be_a_part, (module.__dict__[name], *value)))
        )
        result = edit(module, name, *value, **options)
        _edits += not is_users_own
        return result

    return reporting


def _names_in(kind: type) -> frozenset[str]:
    """Return the attributes that a module's class defines, or mentions anywhere in its code."""
    if (known := _names.get(kind)) is not None:
        return known
    names, codes = {*dir(kind), *_STRUCTURE}, []
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for value in vars(base).values():
            parts = ("fget", "fset", "func", "__func__")  # of properties, and of wrapped methods
            for part in value, *(getattr(value, name, None) for name in parts):
                if inspect.isfunction(part):
                    codes.append(inspect.unwrap(part).__code__)
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    return _names.setdefault(kind, frozenset(names))
