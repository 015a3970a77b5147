"""Runs a step once and makes a plan of it.

Ops go on a backend's tape, which is cut wherever Python has to run. If the step does anything that
cannot be replayed, it still finishes normally, but there is no plan.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from boostr.ops import torch_internals as internals
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.registry import Op
from boostr.runtime import gates
from boostr.runtime.calls import LibraryCall, UsersCall
from boostr.runtime.copies import Copier, Key, PassCopier, Run, rejoin
from boostr.runtime.foreign import is_foreign
from boostr.runtime.listening import Listener, obstacle_in, written_by
from boostr.runtime.passes import PerPass
from boostr.runtime.plan import Plan, StepFunction, Stretch
from boostr.runtime.references import ReferenceRun
from boostr.runtime.resuming import Computed, Event, Script
from boostr.runtime.scene import Scene
from boostr.runtime.tape import Tape, Unrecordable, new_results, storage_id
from boostr.runtime.watch import Watch


@dataclass(eq=False)
class _Piece:
    """A tape, and the call into Python that ends it."""

    tape: Tape
    reads: set[int] = field(default_factory=set)  # storages, also those of the call
    results: list[Tensor] = field(default_factory=list)
    call: LibraryCall | UsersCall | None = None
    watch: Watch | None = None  # over all that has run since the last call of users' code


class Recording(Listener):
    """Records a step of `root`, the model or one of its layers, which `watch` was just made for."""

    def __init__(self, scene: Scene, root: nn.Module, watch: Watch) -> None:
        super().__init__()
        self.obstacle = watch.obstacle
        self.outermost: set[nn.Module] = set()  # the modules that the step itself calls
        self.states: list[object] = []  # those of the cache that its ops use
        self._scene, self._root, self._watch = scene, root, watch
        self._used: set[int] = set()  # the storages that ops are given
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._run = Run(scene.shared)
        self._pieces = [_Piece(scene.new_tape())]
        self._events: list[Event] = []
        self._calls: Counter[tuple[str, str]] = Counter()
        self._made: dict[int, Tensor] = {}  # by storage: all that belongs to this step alone
        self._written: set[int] = set()
        self._handed: dict[Key, Tensor] = {}
        self._passes: dict[int, PassCopier] = {}
        self._writes: set[int] | None = None  # of the kernel that is running, if any
        self._stack: list[nn.Module] = []
        # Since the last call of users' code: the outermost modules that ran, and the storages.
        self._active: set[nn.Module] = set()
        self._touched: set[int] = set()
        self._just_written: set[int] = set()

    def record(
        self, step: StepFunction, inputs: Sequence[Tensor], *, always_watches: bool = False
    ) -> tuple[Any, Plan | None]:
        """Run the step on `inputs`, which become the plan's own. Return its outputs, and a plan.

        Without `always_watches`, a plan that runs no users' code does not check the layers itself.
        """
        self._add_made(inputs)
        with gates.Gates(self._watch.modules):
            outputs = self.listen(step, inputs)
        if self.obstacle:
            return outputs, None
        copier = Copier(outputs, self._made)
        outputs = copier(self._run)[0]  # replays overwrite the originals
        has_users = any(isinstance(piece.call, UsersCall) for piece in self._pieces)
        if has_users or always_watches:
            self._end_stretch()
        try:
            self._check_watches()
            return outputs, self._plan(inputs, copier, has_users)
        except Unrecordable as error:
            self.give_up(str(error))
            return outputs, None

    def stop(self) -> None:
        super().stop()
        while self._run.twins:
            copier, twin = self._run.twins.popitem()
            rejoin(copier.original, twin)

    def run_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self._has_given_up() or self._writes is not None:
            return gates.call_plainly(module, args, kwargs)
        is_whole = gates.is_compiled(module) or internals.has_hooks_for_errors(module)
        if is_whole or module in self._scene.users:
            return self._call_users(module, "layer", gates.call_plainly, module, args, kwargs)
        self._forwards[module] = forward = module.forward
        # As in torch, the first hook that a module gets during its call misses that call.
        is_hooked = internals.has_pre_hooks(module) or internals.has_hooks(module)
        if internals.has_pre_hooks(module):
            hooks = internals.run_pre_hooks
            args, kwargs = self._call_users(module, "pre-hook", hooks, module, args, kwargs)
        self._stack.append(module)
        self._active.add(self._stack[0])
        try:
            out = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        if not is_hooked or not internals.has_hooks(module):
            return out
        return self._call_users(module, "hook", internals.run_hooks, module, args, kwargs, out)

    def run_op(self, op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in((args, kwargs))
        if self._writes is not None:  # another op's kernel calls this one
            kernel = op.kernel_for(args, kwargs, tensors, False)
            if kernel is None or not kernel.replayable:
                self.give_up(f"a kernel calls {op.name}, which has no built-in kernel for that")
            else:
                self._calls[op.name, kernel.backend] += 1
            return op.run(kernel, args, kwargs)
        if internals.any_autocast_enabled():
            self.give_up("autocast is on")
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self.give_up("gradients are enabled")
        if self._has_given_up():
            return op(*args, **kwargs)
        with internals.no_function_modes(), internals.no_dispatch_modes():
            kernel = op.kernel_for(args, kwargs, tensors, False)
            if kernel is not None and kernel.replayable:
                self._writes = writes = set[int]()
                try:
                    result = op.run(kernel, args, kwargs)
                finally:
                    self._writes = None
                self._calls[op.name, kernel.backend] += 1
                self._pieces[-1].tape.add_op(op, args, kwargs, result, writes)
                self._add_taped(tensors, result)
                return self._computed(op, result, writes)
        if kernel is not None or is_foreign(op):
            return self._call_users(op, "op", partial(op.run, kernel), args, kwargs)
        with self.paused():
            return self._run_reference(op, args, kwargs, tensors)

    def run_torch_op(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        tensors, writes = tensors_in((args, kwargs)), written_by(func, args, kwargs)
        try:
            if obstacle := obstacle_in(func, args):
                raise Unrecordable(obstacle)
            if self._pieces[-1].tape.add_torch_op(func, args, kwargs, result, writes):
                self._add_taped(tensors, result)
            else:
                self._call_library(func, args, kwargs, result)
        except Unrecordable as error:
            self.give_up(str(error))
        return self._computed(func, result, writes)

    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        self._pieces[-1].tape.add_call(call, tensors)

    def add_temporary(self, tensor: Tensor) -> None:
        self._pieces[-1].tape.add_temporary(tensor)

    def add_write(self, tensor: Tensor) -> None:
        if self._writes is not None:
            self._writes.add(storage_id(tensor))

    def _run_reference(
        self, op: Op[..., Any], args: Args, kwargs: Kwargs, tensors: list[Tensor]
    ) -> Any:
        """Put a reference on the tape if that can hold it, and otherwise cut the tape."""
        tape, reference = self._pieces[-1].tape, partial(_reference, op)
        run = ReferenceRun(op, args, kwargs) if tape.holds_references else None
        result = op.run(None, args, kwargs) if run is None else run.result
        if run is None or run.obstacle:
            self._call_library(reference, args, kwargs, result)
            return self._computed(op, result, set(map(storage_id, tensors)))
        self._calls.update(run.calls)
        tape.add_reference(reference, args, kwargs, result, run.writes)
        self._add_taped(tensors, result)
        return self._computed(op, result, run.writes)

    def _has_given_up(self) -> bool:
        if self.obstacle and self._writes is None:
            self.stop()
        return self.obstacle is not None

    def _computed(self, target: object, result: Any, writes: set[int]) -> Any:
        self._written |= writes
        self._just_written |= writes
        self._events.append(Computed(target, result))
        return result

    def _add_taped(self, tensors: list[Tensor], result: Any) -> None:
        self._add_reads(tensors)
        self._pieces[-1].results += (fresh := new_results(result, tensors))
        self._add_made(fresh)

    def _add_reads(self, tensors: Sequence[Tensor]) -> None:
        storages = set(map(storage_id, tensors))
        for reads in self._pieces[-1].reads, self._touched, self._used:
            reads |= storages
        self._active.update(self._stack[:1])

    def _add_made(self, tensors: Sequence[Tensor]) -> None:
        self._made |= {storage_id(tensor): tensor.detach() for tensor in tensors}

    def _cut(self, call: LibraryCall | UsersCall) -> None:
        self._pieces[-1].call = call
        self._pieces.append(_Piece(self._scene.new_tape()))

    def _call_library(self, function: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        self._add_reads(tensors := tensors_in((args, kwargs)))
        self._add_made(new_results(result, tensors))
        try:
            self._cut(LibraryCall(function, args, kwargs, result))
        except Unrecordable as error:
            self.give_up(str(error))

    def _call_users(
        self, place: Any, role: str, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        if torch.is_grad_enabled():  # a result could need the graph of all that follows
            self.give_up("gradients are enabled")
        if self._has_given_up():
            return function(*arguments)
        with self.paused():
            try:
                known = self._made, self._pass_copier, self._handed, self._just_written
                call = UsersCall(place, role, function, arguments, *known)
            except Unrecordable as error:
                self.give_up(str(error))
                result = function(*arguments)
            else:
                result = self._first_call(call)
        self._has_given_up()
        return result

    def _first_call(self, call: UsersCall) -> Any:
        self._add_reads(call.reads)
        self._written.update(map(storage_id, call.reads))
        self._end_stretch()
        self._cut(call)
        result, obstacle = call.first(self._run, self._scene.state_of)
        if obstacle:
            self.give_up(f"{self._scene.describe(call)} {obstacle}")
            return result
        self._add_made(call.made)
        self._events.append(call)
        return call.recorded

    def _pass_copier(self, value: PerPass) -> PassCopier:
        if id(value) not in self._passes:
            self._passes[id(value)] = copier = PassCopier(value, self._made)
            self._scene.lasting |= {id(constant): constant for constant in copier.fields.constants}
        return self._passes[id(value)]

    def _end_stretch(self) -> None:
        objects = [*self._active, *self._scene.states_with(self._touched)]
        self._pieces[-1].watch = Watch(objects, self._scene.users) if objects else None
        self.outermost |= self._active
        self._active, self._touched, self._just_written = set(), set(), set()

    def _check_watches(self) -> None:
        self.states = self._scene.states_with(self._used)
        watches = self._watch, *(piece.watch for piece in self._pieces if piece.watch)
        if any(map(Watch.changed, watches)) or self._scene.has_changed(self.states):
            raise Unrecordable("a module changes its own attributes during the step")
        unwatched = self._used.difference(map(storage_id, self._watch.tensors))
        for name, tensor in chain(self._root.named_parameters(), self._root.named_buffers()):
            if storage_id(tensor) in unwatched:
                raise Unrecordable(f"another layer reads {name}, which belongs to a user's layer")

    def _plan(self, inputs: Sequence[Tensor], outputs: Copier, has_users: bool) -> Plan:
        written = [n for n, tensor in enumerate(inputs) if storage_id(tensor) in self._written]
        needed = set(map(storage_id, (*outputs.buffers, *(inputs[n] for n in written))))
        stretches = [Stretch()]
        for piece in reversed(self._pieces):
            if isinstance(call := piece.call, UsersCall):
                call.only_later_reads(needed)
                stretches.insert(0, Stretch(call=call))
                needed.update(map(storage_id, call.reads))
            elif call is not None:
                stretches[0].segments.insert(0, call)
                needed.update(map(storage_id, call.reads))
            segment = piece.tape.finish([t for t in piece.results if storage_id(t) in needed])
            stretches[0].segments[:0] = [] if segment is None else [segment]
            stretches[0].watches += [] if piece.watch is None else [piece.watch]
            needed |= piece.reads
        read = [n for n, tensor in enumerate(inputs) if storage_id(tensor) in needed]
        script = Script(self._events, self._forwards) if has_users else Script([], {})
        overlaps = self._pieces[0].tape.asynchronous and not has_users
        return Plan(inputs, read, written, stretches, outputs, self._calls, script, overlaps)


def _reference(op: Op[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op.run(None, args, kwargs)
