"""Notices changes to a model that would make a recorded step stale."""

import enum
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
from boostr.runtime.foreign import GLOBAL_HOOKS, foreign_modules

# Bookkeeping that every module has and no forward pass reads.
_IRRELEVANT = vars(nn.Module()).keys() - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_NOT_STATE = (type, types.ModuleType, types.FunctionType, enum.Enum, Op)
_MOST_OBJECTS = 100_000  # beyond this, checking them would cost more than a replay saves


class Watch:
    """A snapshot of all that can be reached through the attributes of a model and other objects.

    Everything is compared by identity. Tensors are also compared by where their data lies, since
    `.to()` keeps a parameter's identity. Their values do not matter: a replay reads those afresh.
    A class can list attributes that no forward pass reads as `_unwatched`.
    """

    def __init__(self, model: nn.Module, others: Iterable[object]) -> None:
        self.obstacle: str | None = None  # why the model's Python must run on every step
        self._model = weakref.ref(model)  # the model's cache pool holds this watch
        self._containers: list[Collection[Any]] = [*GLOBAL_HOOKS]
        self._views: list[Iterable[Any]] = []  # live views of the containers that hold anything
        self._owners: list[object] = []
        self._dicts: list[Mapping[str, Any]] = []  # with `_names`, the place of each attribute
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._walk([model, *others])
        if (path := next(foreign_modules(model, "replayable"), None)) is not None:
            self.obstacle = (
                self.obstacle
                or f"{path or 'the model'} runs a user's code, and does not set replayable = True"
            )
        if any(GLOBAL_HOOKS):
            self.obstacle = "a global module hook is registered"
        self._sizes = list(map(len, self._containers))
        self._items = list(self._current())
        self._aliases = [tensor.detach() for tensor in self._tensors]

    def changed(self) -> bool:
        """Return whether anything differs from the snapshot."""
        # This runs once a token, so the loops are left to map and all.
        try:
            return not (
                list(map(len, self._containers)) == self._sizes
                and all(map(operator.is_, self._current(), self._items))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            )
        except (RuntimeError, KeyError):  # a tensor is on another device, or an attribute is gone
            return True

    def _current(self) -> Iterator[Any]:
        attributes = map(operator.getitem, self._dicts, self._names)
        kinds = map(type, chain([self._model()], self._owners))
        return chain(attributes, kinds, chain.from_iterable(self._views))

    def _walk(self, pending: list[Any]) -> None:
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS or id(value) in seen:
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
                self._tensors.append(value)
            elif isinstance(value, tuple | frozenset):
                pending += value
            elif hasattr(type(value), "__array_interface__") and getattr(value, "ndim", True):
                self.obstacle = f"a module holds a {type(value).__name__}, which cannot be watched"
            elif hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE):
                pending += self._attributes(value, seen)

    def _attributes(self, owner: object, seen: set[int]) -> list[Any]:
        own: Mapping[str, Any] = vars(owner)
        if owner is self._model():
            own = _WeakAttributes(owner)
        else:
            self._owners.append(owner)
        names = vars(owner).keys() - getattr(type(owner), "_unwatched", ())
        places: list[tuple[Mapping[str, Any], Collection[str]]] = [(own, names)]
        if isinstance(owner, nn.Module):
            names -= _IRRELEVANT
            self._note_obstacle(owner)
        for kind in type(owner).__mro__:
            if id(kind) not in seen and kind not in (nn.Module, object):
                seen.add(id(kind))
                places.append((vars(kind), [name for name in vars(kind) if name[:2] != "__"]))
        values = []
        for attributes, watched in places:
            self._containers.append(attributes)
            self._dicts += [attributes] * len(watched)
            self._names += watched
            values += [attributes[name] for name in watched]
        return values

    def _note_obstacle(self, module: nn.Module) -> None:
        # Hooks on the model itself run outside the step.
        model = self._model()
        assert model is not None
        hooked = module is not model and (module._forward_hooks or module._forward_pre_hooks)
        if self.obstacle is None and (
            hooked or not vars(module).get("replayable", getattr(type(module), "replayable", True))
        ):
            names = (name for name, other in model.named_modules() if other is module)
            reason = "has a hook" if hooked else "sets replayable = False"
            self.obstacle = f"{next(names, '') or type(module).__name__} {reason}"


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
