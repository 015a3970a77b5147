"""Notices changes to a model that would make a recorded step stale."""

import enum
import functools
import inspect
import operator
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from boostr.ops.registry import Op
from boostr.ops.torch_internals import CALL_OVERRIDE, GLOBAL_HOOKS
from boostr.runtime.foreign import UsersLayers

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})

_STRUCTURE = frozenset({"training", "_parameters", "_buffers", "_modules"})
# Bookkeeping that every module has. Hooks are looked up when they run, so only their count matters.
_IRRELEVANT = vars(nn.Module()).keys() - _STRUCTURE | {CALL_OVERRIDE}
_NOT_STATE = (type, types.ModuleType, types.FunctionType, enum.Enum, Op)
_MOST_OBJECTS = 100_000  # beyond this, checking them would cost more than a replay saves


class Watch:
    """A snapshot of all that recorded code can reach through the attributes of some objects.

    Everything is compared by identity. Tensors are also compared by where their data lies, since
    `.to()` keeps a parameter's identity. Their values do not matter: a replay reads those afresh.
    A class can list attributes that no forward pass reads as `_unwatched`.

    Users' code runs on every step, so it may keep what it likes in its own layers, and in new
    attributes of boostr's. Those are not watched.
    """

    def __init__(
        self,
        objects: Iterable[object],
        users: UsersLayers,
        *,
        model: nn.Module | None = None,
        without: Iterable[object] = (),
    ) -> None:
        """With a `model`, that is watched too, and so are its modules' classes and global hooks."""
        self.obstacle: str | None = None  # why changes could go unnoticed
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._users, self._model = users, _no_model if model is None else weakref.ref(model)
        self._containers: list[Collection[Any]] = [] if model is None else [*GLOBAL_HOOKS]
        self._views: list[Iterable[Any]] = []  # live views of the containers that hold anything
        self.owners: list[object] = []
        self._dicts: list[Mapping[str, Any]] = []  # with `_names`, the place of each attribute
        self._names: list[str] = []
        self._layers: list[_Layer] = []
        seen, pending = set(map(id, without)), [*objects]
        if model is not None:
            pending.append(model)
            for kind in {type(module) for module in model.modules()}:
                pending += self._class_attributes(kind, users.has_class(kind), seen)
        self._walk(pending, seen)
        self._sizes = list(map(len, self._containers))
        self._layer_dicts = [layer.own for layer in self._layers]
        self._layer_sizes = [layer.size for layer in self._layers]
        self._items = list(self._current())
        self._aliases = [tensor.detach() for tensor in self.tensors]

    def changed(self) -> bool:
        """Return whether anything differs from the snapshot."""
        # This runs once a token, so the loops are left to map and all.
        try:
            return not (
                list(map(len, self._containers)) == self._sizes
                and (list(map(len, self._layer_dicts)) == self._layer_sizes or self._same_names())
                and all(map(operator.is_, self._current(), self._items))
                and all(map(Tensor.is_set_to, self.tensors, self._aliases))
            )
        except (RuntimeError, KeyError):  # a tensor is on another device, or an attribute is gone
            return True

    def _same_names(self) -> bool:
        """Return whether the attributes that have come or gone are ones that do not matter."""
        for number, layer in enumerate(self._layers):
            if (size := len(layer.own) - (CALL_OVERRIDE in layer.own)) != self._layer_sizes[number]:
                if layer.relevant() != layer.names:
                    return False
                self._layer_sizes[number] = size
        return True

    def _current(self) -> Iterator[Any]:
        attributes = map(operator.getitem, self._dicts, self._names)
        kinds = map(type, chain([self._model()], self.owners))
        return chain(attributes, kinds, chain.from_iterable(self._views))

    def _walk(self, pending: list[Any], seen: set[int]) -> None:
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if len(seen) > _MOST_OBJECTS:
                self.obstacle = "the modules hold too many objects to watch"
                return
            if isinstance(value, dict | list | set | deque):
                self._containers.append(value)
                if value:
                    views = (value, value.values()) if isinstance(value, dict) else (value,)
                    self._views += views
                    pending += views[-1]
            elif isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, tuple | frozenset):
                pending += value
            elif hasattr(type(value), "__array_interface__") and getattr(value, "ndim", True):
                self.obstacle = f"a module holds a {type(value).__name__}, which cannot be watched"
            elif hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE):
                pending += self._attributes(value)
                if self._model() is not None and not self._is_users(value):
                    pending += self._class_attributes(type(value), False, seen)

    def _attributes(self, owner: object) -> list[Any]:
        """Watch an object's own attributes, and return those to look into."""
        own: Mapping[str, Any] = vars(owner)
        if not isinstance(owner, nn.Module):
            self.owners.append(owner)
            self._containers.append(own)
            return self._places(own, own.keys() - getattr(type(owner), "_unwatched", ()))
        if owner is self._model():  # whose hooks run outside the step
            self._layers.append(layer := _Layer(type(owner), _WeakAttributes(owner), False))
            return self._places(layer.own, layer.names)
        self.owners.append(owner)
        self.modules.append(owner)
        self._layers.append(layer := _Layer(type(owner), own, is_users := self._is_users(owner)))
        values = self._places(own, layer.names)
        if is_users:
            return []
        self._containers += self._places(own, ("_forward_hooks", "_forward_pre_hooks"))
        return values

    def _is_users(self, value: object) -> bool:
        return isinstance(value, nn.Module) and value is not self._model() and value in self._users

    def _class_attributes(self, kind: type, is_users: bool, seen: set[int]) -> list[Any]:
        values: list[Any] = []
        for base in kind.__mro__:
            if id(base) not in seen and base not in (nn.Module, object):
                own = vars(base)
                names = [name for name in own if name[:2] != "__"]
                self._containers.append(own)
                if is_users:  # it only matters that the class stays one whose Python runs
                    self._places(own, [n for n in names if callable(own[n]) or n == "replayable"])
                else:
                    seen.add(id(base))
                    values += self._places(own, names)
        return values

    def _places(self, attributes: Mapping[str, Any], names: Collection[str]) -> list[Any]:
        self._dicts += [attributes] * len(names)
        self._names += names
        return [attributes[name] for name in names]


class _Layer:
    """Which of a module's own attributes a recording depends on."""

    def __init__(self, kind: type, own: Mapping[str, Any], is_users: bool) -> None:
        self.own, self._kind, self._is_users = own, kind, is_users
        self.size = len(own) - (CALL_OVERRIDE in own)
        self.names = self.relevant()

    def relevant(self) -> set[str]:
        own = dict(self.own)
        if self._is_users:
            return {n for n in own.keys() - _IRRELEVANT if callable(own[n]) or n == "replayable"}
        names = own.keys() - _IRRELEVANT - set(getattr(self._kind, "_unwatched", ()))
        if "replayable" in own or hasattr(self._kind, "replayable"):  # it may read any of them
            return names
        read = _names_in(self._kind)
        return {name for name in names if name in read or own[name] is None or callable(own[name])}


@functools.lru_cache(1024)
def _names_in(kind: type) -> frozenset[str]:
    """Return the attributes that a module's class defines, or mentions anywhere in its code."""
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
    return frozenset(names)


def _no_model() -> nn.Module | None:
    return None


class _WeakAttributes(Mapping[str, Any]):
    """A live view of `vars(owner)`. Holding that dict itself would make a reference cycle through
    the model's cache pool, and `del model` would not free the weights at once.
    """

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)

    def __getitem__(self, name: str) -> Any:
        return self._current()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def _current(self) -> dict[str, Any]:
        return getattr(self._owner(), "__dict__", {})
