"""Copies values between a plan's tensors, which every step overwrites, and users' code.

The copying is worked out once, when a step is recorded, as a tree of small functions.
"""

import ctypes
import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from boostr.ops.torch_internals import version_of
from boostr.runtime.passes import Handover, PerPass
from boostr.runtime.tape import Unrecordable, storage_id
from boostr.runtime.watch import ATOMS

_LARGE = 1 << 15  # elements, from which torch copies on several threads
_PLAIN = Tensor, nn.Parameter


Key = tuple[int, torch.dtype]  # a storage, and the dtype as which it is read


@dataclass
class Run:
    """What users' code shares during one run of a plan."""

    shared: dict[object, Any]  # for `Step.once`
    twins: dict["PassCopier", "Twin"] = field(default_factory=dict)
    copies: dict[Key, Tensor] = field(default_factory=dict)  # of the plan's tensors, so far


_Build = Callable[[list[Tensor], Run], Any]
Take = Callable[[Any, Run], bool]


class Copier:
    """Makes a value anew, with a copy of each tensor that the step `made`.

    Weights, the cache's tensors and all other objects stay themselves. Whole storages are copied,
    so that views of one tensor are again views of one tensor.
    """

    def __init__(
        self,
        value: Any,
        made: Container[int],
        pass_copier: Callable[[PerPass], "PassCopier"] | None = None,
        shared: dict[Key, Tensor] | None = None,
    ) -> None:
        """Copiers that are given the same `shared` make one copy of a storage between them."""
        self.buffers: list[Tensor] = []  # the plan's own tensors, each over a whole storage
        self._is_shared, self._wholes = shared is not None, {} if shared is None else shared
        self.constants: list[Any] = []
        self.passes: list[PassCopier] = []
        self._build = self._builder(value, made, pass_copier, {})
        self._value = value if self._build is None else None
        self._sources = [
            (key_of(t), _copied if t.is_cpu and t.numel() >= _LARGE else Tensor.clone, t)
            for t in self.buffers
        ]

    def __call__(self, run: Run) -> tuple[Any, list[Tensor]]:
        """Return the new value, and its copy of each of the `buffers`."""
        known, copies = run.copies if self._is_shared else {}, []
        for key, clone, buffer in self._sources:
            if (copy := known.get(key)) is None:
                copy = known[key] = clone(buffer)
            copies.append(copy)
        return self._value if self._build is None else self._build(copies, run), copies

    def _builder(
        self, value: Any, made: Any, pass_copier: Any, numbers: dict[Any, int]
    ) -> _Build | None:
        """Return None for a value that stays itself."""
        if isinstance(value, Tensor) and storage_id(value) in made:
            return self._view_builder(value, numbers)
        if isinstance(value, PerPass) and pass_copier is not None:
            self.passes.append(copier := pass_copier(value))
            return lambda _, run: copier.twin(run).value
        if not isinstance(value, tuple | list | dict):
            self.constants.append(value)
            return None
        fixed: Any = dict(value) if isinstance(value, dict) else list(value)
        places = [*fixed] if isinstance(value, dict) else range(len(fixed))
        builders = [(at, self._builder(fixed[at], made, pass_copier, numbers)) for at in places]
        parts = [(at, part) for at, part in builders if part is not None]
        for at, _ in parts:
            fixed[at] = None
        make: Any = dict if isinstance(value, dict) else getattr(value, "_make", type(value))

        def build(copies: list[Tensor], run: Run) -> Any:
            items = fixed.copy()
            for at, part in parts:
                items[at] = part(copies, run)
            return make(items)

        return build

    def _view_builder(self, tensor: Tensor, numbers: dict[Any, int]) -> _Build:
        number = numbers.setdefault(key := key_of(tensor), len(self.buffers))
        if number == len(self.buffers):
            storage = tensor.untyped_storage()
            is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
            whole = tensor.detach() if is_whole else tensor.new_empty(0).set_(storage)
            self.buffers.append(self._wholes.setdefault(key, whole))
        if tensor.is_set_to(self.buffers[number]):
            return lambda copies, _: copies[number]
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda copies, _: copies[number].as_strided(*place)


class Twin(NamedTuple):
    """The copy of a `Step` that all of the users' code gets during one run."""

    value: PerPass
    copies: list[Tensor]
    fields: list[Any]  # as they were made
    versions: list[int] | None  # of the copies, which have none in inference mode


class PassCopier:
    """Makes the twin of a recorded `Step`."""

    def __init__(self, original: PerPass, made: Container[int]) -> None:
        self.original = original
        self.fields = Copier(fields_of(original), made)
        self.handed: dict[str, Any] = {}  # while recording: what the twin's handover has got
        if any(map(callable, self.fields.constants)):
            raise Unrecordable("the step holds a function")

    def twin(self, run: Run) -> Twin:
        if (twin := run.twins.get(self)) is None:
            fields, copies = self.fields(run)
            value = rebuilt_pass(type(self.original), fields, run.shared, {})
            versions = None if torch.is_inference_mode_enabled() else [*map(version_of, copies)]
            twin = run.twins[self] = Twin(value, copies, [*vars(value).values()], versions)
        return twin

    def settle(self, run: Run) -> bool:
        """Take over writes to the twin's tensors. Return False if it has got other attributes."""
        value, copies, fields, versions = run.twins[self]
        if versions is None or versions != [*map(version_of, copies)]:
            for buffer, copy in zip(self.fields.buffers, copies, strict=True):
                buffer.copy_(copy)
        now = vars(value).values()
        return len(now) == len(fields) and all(map(operator.is_, now, fields))


def rejoin(original: PerPass, twin: Twin) -> None:
    """Make a `Step` and its twin agree again, for a pass that goes on op by op with both."""
    value, _, fields, _ = twin
    changed = {n: v for n, v in fields_of(value).items() if not any(v is old for old in fields)}
    value._shared.update(original._shared)
    value._handover.values.update(original._handover.values | value._handover.values)
    vars(original).update(changed, _shared=value._shared, _handover=value._handover)


def fields_of(value: PerPass) -> dict[str, Any]:
    return {n: v for n, v in vars(value).items() if n not in ("_shared", "_handover")}


def rebuilt_pass(
    kind: type[PerPass], fields: dict[str, Any], shared: dict[object, Any], handed: dict[str, Any]
) -> PerPass:
    value = object.__new__(kind)
    vars(value).update(fields, _shared=shared, _handover=Handover(handed))
    return value


class Taker:
    """Gives a result of users' code a place in the plan, and fills that in later steps.

    `recorded` stands for the result in the rest of the recording. `take(result, run)` returns
    False if a later result has another form, for which the rest of the plan would be wrong.
    """

    def __init__(self, result: Any, run: Run, given: list[Any], state: Container[int]) -> None:
        """The code got the objects in `given` as themselves. `state` has the cache's storages.

        Raises Unrecordable for a result that is not made of tensors, numbers and those objects.
        """
        self.buffers: list[Tensor] = []
        kept = {storage_id(value) for value in given if isinstance(value, Tensor)}
        self.recorded, self.take = self._of(
            result, run, given, lambda at: at in kept or at in state
        )

    def _of(
        self, value: Any, run: Run, given: list[Any], lasts: Callable[[int], bool]
    ) -> tuple[Any, Take]:
        kind = type(value)
        if kind in _PLAIN and value.layout is torch.strided:
            return _itself(value) if lasts(storage_id(value)) else self._buffered(value, run)
        if kind in ATOMS:
            return value, lambda new, _: type(new) is kind and new == value
        if any(value is known for known in given):
            return value, lambda new, _: new is value
        for copier, twin in run.twins.items():
            if value is twin.value:
                return copier.original, lambda new, run: new is run.twins[copier].value  # noqa: B023
        if not isinstance(value, tuple | list | dict):
            raise Unrecordable(f"returns a {kind.__name__}")
        keys = [*value] if isinstance(value, dict) else None
        held = value.values() if isinstance(value, dict) else value
        parts = [self._of(item, run, given, lasts) for item in held]
        items, takes = [part[0] for part in parts], [part[1] for part in parts]

        def take(new: Any, run: Run) -> bool:
            if type(new) is not kind or len(new) != len(takes) or (keys and [*new] != keys):
                return False
            pairs = zip(takes, new.values() if keys else new, strict=True)
            return all([take_one(item, run) for take_one, item in pairs])

        if keys is not None:
            return dict(zip(keys, items, strict=True)), take
        return getattr(value, "_make", kind)(items), take

    def _buffered(self, tensor: Tensor, run: Run) -> tuple[Tensor, Take]:
        self.buffers.append(buffer := tensor.detach().clone())
        form, key, strides = (
            (buffer.shape, buffer.dtype, buffer.device),
            key_of(buffer),
            buffer.stride(),
        )

        def take(new: Any, run: Run) -> bool:
            if type(new) not in _PLAIN or (new.shape, new.dtype, new.device) != form:
                return False
            buffer.copy_(new)
            if new.stride() == strides and not new.storage_offset():
                run.copies[key] = new  # so that later code gets this very tensor, as it would have
            return True

        take(tensor, run)
        return buffer.detach(), take


def key_of(tensor: Tensor) -> Key:
    return storage_id(tensor), tensor.dtype


def _itself(tensor: Tensor) -> tuple[Tensor, Take]:
    """A tensor of the cache is not copied, since later ops may write to it."""
    old = tensor.detach()
    form = old.dtype, old.device

    def take(new: Any, _: Run) -> bool:
        return type(new) in _PLAIN and (new.dtype, new.device) == form and new.is_set_to(old)

    return tensor, take


def _copied(tensor: Tensor) -> Tensor:
    """Copy on this thread. `clone` would wait for torch's threads, which a busy machine delays."""
    copy = torch.empty_like(tensor)  # with the same strides, since it covers a whole storage
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy
