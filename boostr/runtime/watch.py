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

from boostr import ops
from boostr.ops.registry import Op
from boostr.ops.torch_internals import GLOBAL_HOOKS
from boostr.runtime.attributes import Relevant, edits, reports_edits
from boostr.runtime.foreign import OP_NAMES, UsersLayers, overrides_call, patched_op

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})

_NOT_STATE = (type, types.ModuleType, types.FunctionType, enum.Enum, Op)
_MOST_OBJECTS = 100_000  # beyond this, checking them would cost more than a replay saves


class Watch:
    """A snapshot of all that recorded code can reach through the attributes of some objects.

    Everything is compared by identity. Tensors are also compared by where their data lies, since
    `.to()` keeps a parameter's identity. Their values do not matter: a replay reads those afresh.
    A class can list attributes that no forward pass reads as `_unwatched`.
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
        self.owners: list[object] = []  # the objects with attributes, apart from the model
        self.tensors: list[Tensor] = []
        self._users, self._model = users, _no_model if model is None else weakref.ref(model)
        # The quick check looks at the first only after a layer has reported an edit.
        self._reported, self._silent = _Snapshot(), _Snapshot()
        self._weights = _Snapshot()  # the places of the reporting layers' parameters
        self._edits, self._seen = edits(), set(map(id, without))
        self._exposed: set[int] = set()  # the `replayable` layers, and those inside them
        self._in_tables: set[int] = set()  # the reporting layers' parameters and buffers
        pending = [*objects]
        if model is not None:
            kinds: set[type] = {type(module) for module in model.modules()}
            for kind in kinds:
                reports_edits(kind)  # which adds to the class
            for kind in kinds:
                pending += self._class_attributes(kind, users.has_class(kind))
            pending.append(model)
            self._reported.containers += GLOBAL_HOOKS
            self._reported.add_places(vars(nn.Module), ("__call__", "_call_impl"))
            self._reported.add_places(vars(ops), OP_NAMES)
            if name := patched_op():
                self.obstacle = f"boostr.ops.{name} is patched; attach a kernel to the op instead"
        self._walk(pending)
        self._seen.clear()
        self._reported.take()
        self._silent.take()
        self._kinds = self._current_kinds()
        self._aliases = [tensor.detach() for tensor in self.tensors]
        self._other_tensors = [t for t in self.tensors if id(t) not in self._in_tables]
        self._in_tables.clear()
        self._addresses = [] if self.obstacle else self._current_addresses()

    @property
    def modules(self) -> list[nn.Module]:
        return [owner for owner in self.owners if isinstance(owner, nn.Module)]

    def changed(self) -> bool:
        """Return whether anything differs from the snapshot."""
        try:
            return not (
                self._reported.holds()
                and self._silent.holds()
                and self._current_kinds() == self._kinds
                and all(map(Tensor.is_set_to, self.tensors, self._aliases))
            )
        except (RuntimeError, KeyError):  # a tensor is on another device, or an attribute is gone
            return True

    def edited(self) -> bool:
        """Like `changed`, but several times faster, for use in the middle of a step.

        It misses a patch of a class or an op. In boostr's layers it also misses a write to a
        `__dict__`, a private table or a buffer's `data`, unless that replaces a parameter.
        """
        if (now := edits()) != self._edits:
            if self.changed():
                return True
            self._edits = now
        try:
            return not self._silent.holds() or self._current_addresses() != self._addresses
        except (RuntimeError, KeyError, TypeError):  # a tensor is gone
            return True

    def _current_kinds(self) -> list[type]:
        return list(map(type, chain([self._model()], self.owners)))

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, chain(self._weights.current(), self._other_tensors)))

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if len(self._seen) > _MOST_OBJECTS:
                self.obstacle = "the modules hold too many objects to watch"
                return
            if isinstance(value, dict | list | set | deque):
                pending += self._silent.add_container(value)
            elif type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
                self.tensors.append(value)
            elif isinstance(value, Tensor):
                self.obstacle = "a module holds a sparse tensor or a tensor subclass"
            elif isinstance(value, tuple | frozenset):
                pending += value
            elif hasattr(type(value), "__array_interface__") and getattr(value, "ndim", True):
                self.obstacle = f"a module holds a {type(value).__name__}, which cannot be watched"
            elif isinstance(value, nn.Module):
                pending += self._module_attributes(value)
            elif hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE):
                pending += self._attributes(value)

    def _attributes(self, owner: object) -> list[Any]:
        """Watch an object's attributes, and return the values to look into."""
        self.owners.append(owner)
        kind, own = type(owner), vars(owner)
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        is_method = hasattr(kind, "__get__")  # such as a static one, which belongs to a class
        snapshot = self._reported if is_frozen or is_method else self._silent
        snapshot.containers.append(own)
        names = own.keys() - getattr(kind, "_unwatched", ())
        return snapshot.add_places(own, names) + self._class_attributes(kind, False)

    def _module_attributes(self, module: nn.Module) -> list[Any]:
        kind: type = type(module)
        is_model = module is self._model()
        own: Mapping[str, Any] = _WeakAttributes(module) if is_model else vars(module)
        self.owners += [] if is_model else [module]
        is_users = not is_model and module in self._users
        if not is_model and overrides_call(module):
            self.obstacle = f"{kind.__name__}.__call__ runs a user's code; use forward instead"
        if not is_users and ("replayable" in own or hasattr(kind, "replayable")):
            self._exposed.update(map(id, module.modules()))
        is_exposed = id(module) in self._exposed
        snapshot = self._reported if reports_edits(kind) and not is_exposed else self._silent
        snapshot.layers.append(relevant := Relevant(kind, own, is_users, is_exposed))
        values = snapshot.add_places(own, relevant.names)
        if is_users:
            return []
        # Hooks are looked up when they run, so only their count matters. The model's run outside.
        tables = () if is_model else ("_forward_hooks", "_forward_pre_hooks")
        self._reported.containers += snapshot.add_places(own, tables)
        if snapshot is self._reported:
            for table in module._parameters, module._buffers, module._modules:
                self._seen.add(id(table))
                values += snapshot.add_container(table)
                self._in_tables.update(map(id, table.values()))
            given = [name for name, weight in module._parameters.items() if weight is not None]
            self._weights.add_places(module._parameters, given)
        return values + self._class_attributes(kind, False)

    def _class_attributes(self, kind: type, is_users: bool) -> list[Any]:
        values: list[Any] = []
        for base in kind.__mro__ if self._model() is not None else ():
            if id(base) not in self._seen and base not in (nn.Module, object):
                own = vars(base)
                names = [name for name in own if name[:2] != "__" or name == "__call__"]
                self._reported.containers.append(own)
                if is_users:  # it only matters that the class stays one whose Python runs
                    names = [name for name in names if callable(own[name]) or name == "replayable"]
                    self._reported.add_places(own, names)
                else:
                    self._seen.add(id(base))
                    values += self._reported.add_places(own, names)
        return values


class _Snapshot:
    """The sizes of some containers, and the objects in some places."""

    def __init__(self) -> None:
        self.containers: list[Collection[Any]] = []
        self.layers: list[Relevant] = []
        self._views: list[Iterable[Any]] = []  # live views of the containers that hold anything
        self._dicts: list[Mapping[str, Any]] = []  # with `_names`, the place of each attribute
        self._names: list[str] = []

    def add_container(self, container: Collection[Any]) -> list[Any]:
        """Watch all that it holds, and return that."""
        self.containers.append(container)
        if not container:
            return []
        views = (container, container.values()) if isinstance(container, dict) else (container,)
        self._views += views
        return [*views[-1]]

    def add_places(self, attributes: Mapping[str, Any], names: Collection[str]) -> list[Any]:
        """Watch these entries, and return their values."""
        self._dicts += [attributes] * len(names)
        self._names += names
        return [attributes[name] for name in names]

    def take(self) -> None:
        self._sizes, self._items = list(map(len, self.containers)), list(self.current())
        self._layer_dicts = [layer.own for layer in self.layers]
        self._layer_sizes = [layer.size for layer in self.layers]

    def current(self) -> Iterator[Any]:
        attributes = map(operator.getitem, self._dicts, self._names)
        return chain(attributes, chain.from_iterable(self._views)) if self._views else attributes

    def holds(self) -> bool:
        # This runs once a token or more, so the loops are left to map and all.
        if self.layers and list(map(len, self._layer_dicts)) != self._layer_sizes:
            if not all(map(Relevant.are_the_same, self.layers)):
                return False
            self._layer_sizes = [layer.size for layer in self.layers]
        sizes = list(map(len, self.containers))
        return sizes == self._sizes and all(map(operator.is_, self.current(), self._items))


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
