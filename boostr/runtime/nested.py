"""Replays the boostr layers that users' code calls, such as the block inside a wrapper.

Each such call is a small step of its own, with a plan for each form that its arguments take.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from boostr.ops.arguments import Args, Kwargs, map_leaves, writable
from boostr.runtime import gates
from boostr.runtime.backoff import Backoff
from boostr.runtime.copies import fields_of, rebuilt_pass
from boostr.runtime.passes import PerPass
from boostr.runtime.plan import Plan
from boostr.runtime.recording import Recording
from boostr.runtime.scene import Scene
from boostr.runtime.setting import op_setting
from boostr.runtime.tape import Unrecordable, storage_id
from boostr.runtime.watch import ATOMS, Watch

_MOST_FORMS = 4  # for one layer; a caller whose shapes keep changing gets no more plans


@dataclass
class _Layer:
    plans: dict[object, Plan | None] = field(default_factory=dict)  # None for an obstacle
    backoff: Backoff = field(default_factory=Backoff)
    is_running: bool = False  # its own hook may call it again


class NestedCalls:
    """`layers` are those that users' code has called so far."""

    def __init__(self, scene: Scene) -> None:
        self.layers: dict[nn.Module, _Layer] = {}
        self.scene, self._setting = scene, op_setting()

    @contextmanager
    def serving(self, modules: Iterable[nn.Module]) -> Iterator[dict[object, Any]]:
        """Surround a step, in which calls of these modules come here. Yield `Step.once`'s dict."""
        self.scene.shared, token = {}, gates.handler.set(self._call)
        try:
            with gates.Gates(modules):
                yield self.scene.shared
        finally:
            gates.handler.reset(token)
            self.scene.shared = {}

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if (layer := self.layers.get(module)) is None:
            # torch's own layers are as fast by themselves, and users' layers have to run.
            is_ours = type(module).__module__.partition(".")[0] == "boostr"
            if not is_ours or module in self.scene.users or gates.is_compiled(module):
                return gates.call_plainly(module, args, kwargs)
            layer = self.layers[module] = _Layer()
        if layer.is_running or torch.is_grad_enabled() or op_setting() != self._setting:
            return gates.call_plainly(module, args, kwargs)
        try:
            given = _Arguments((args, kwargs), self.scene)
        except Unrecordable:
            return gates.call_plainly(module, args, kwargs)
        layer.is_running = True
        try:
            return self._run(module, layer, given)
        finally:
            layer.is_running = False

    def _run(self, module: nn.Module, layer: _Layer, given: "_Arguments") -> Any:
        def step(*tensors: Tensor) -> Any:
            (args, kwargs), passes = given.rebuilt(iter(tensors))
            before = [dict(value._handover.values) for value in passes]
            out = module(*args, **kwargs)
            return out, [_added(*pair) for pair in zip(passes, before, strict=True)]

        if given.form not in layer.plans:
            if len(layer.plans) >= _MOST_FORMS or not layer.backoff.allows_recording():
                return gates.call_plainly(module, *given.value)
            self.scene.look_at_states()
            given = _Arguments(given.value, self.scene)
            inputs = [tensor.detach().clone() for tensor in given.tensors]
            recording = Recording(self.scene, module, Watch([module], self.scene.users))
            (out, handed), plan = recording.record(step, inputs, always_watches=True)
            layer.plans[given.form] = plan
            changed = range(len(inputs)) if plan is None else plan.written
        elif (plan := layer.plans[given.form]) is None:
            return gates.call_plainly(module, *given.value)
        else:
            inputs, changed = [*plan.inputs], plan.written
            out, handed = plan.run(step, given.tensors, self.scene.shared)
            if plan.is_spoilt:
                del layer.plans[given.form]
            else:
                layer.backoff.note_replay()
        for number in changed:
            if writable(given.tensors[number]):
                given.tensors[number].copy_(inputs[number])
        for value, added in zip(given.passes, handed, strict=True):
            value._handover.values.update(added)
        return out


class _Arguments:
    """Splits a call's arguments into tensors to copy, and a `form` that stands for the rest."""

    def __init__(self, value: tuple[Args, Kwargs], scene: Scene) -> None:
        self.value, self._scene = value, scene
        self.tensors: list[Tensor] = []
        self.passes: list[PerPass] = []
        self.form = self._form_of(value)

    def _form_of(self, value: Any) -> object:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter:
            if value.layout is not torch.strided:
                raise Unrecordable
            if storage_id(value) in self._scene.state_of:  # which the layer may write to
                return value.data_ptr(), value.shape, value.stride(), value.dtype
            self.tensors.append(value)
            return value.shape, value.dtype, value.device
        if kind in ATOMS:
            return kind, value
        if isinstance(value, tuple | list):
            return kind, *map(self._form_of, value)
        if isinstance(value, dict):
            return kind, *value, *map(self._form_of, value.values())
        if isinstance(value, PerPass) and value._shared is self._scene.shared:
            self.passes.append(value)
            return kind, self._form_of((fields_of(value), value._handover.values))
        if id(value) not in self._scene.lasting:
            raise Unrecordable
        return id(value)

    def rebuilt(self, tensors: Iterator[Tensor]) -> tuple[Any, list[PerPass]]:
        """Return the arguments with other `tensors`, and the steps among them, which are new."""
        passes: list[PerPass] = []
        copied = set(map(id, self.tensors))

        def changed(value: Any) -> Any:
            if isinstance(value, PerPass):
                fields, handed = map_leaves(changed, (fields_of(value), value._handover.values))
                passes.append(rebuilt_pass(type(value), fields, {}, handed))
                return passes[-1]
            return next(tensors) if id(value) in copied else value

        return map_leaves(changed, self.value), passes


def _added(value: PerPass, before: dict[str, Any]) -> dict[str, Any]:
    now = value._handover.values
    return {name: item for name, item in now.items() if before.get(name) is not item}
