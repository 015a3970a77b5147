"""What the recordings of one step have in common: the backend, the layers and the cache."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from boostr.runtime.calls import UsersCall
from boostr.runtime.foreign import UsersLayers
from boostr.runtime.tape import Tape, storage_id
from boostr.runtime.watch import Watch


class Scene:
    """It does not hold the model itself, whose cache pool holds this."""

    def __init__(
        self, model: nn.Module, states: Sequence[object], new_tape: Callable[[], Tape]
    ) -> None:
        self.new_tape, self.users = new_tape, UsersLayers()
        self.paths = {module: path for path, module in model.named_modules() if module is not model}
        self.shared: dict[object, Any] = {}  # for `Step.once` in users' code, new in every step
        # By id, the objects that are the same in every step: the states, and what the step holds.
        self.lasting: dict[int, object] = {}
        self.state_of: dict[int, object] = {}  # the layer's state that each storage belongs to
        self._states = [*states]
        self._watches: dict[int, Watch] = {}  # by the state's id; they keep those storages alive

    def look_at_states(self) -> None:
        """Take note of the tensors that the states hold now. Users' code may replace them."""
        if self._watches and not self.has_changed(self._states):
            return
        self._watches = {id(state): Watch([state], self.users) for state in self._states}
        self.state_of = {}
        for state in self._states:
            watch = self._watches[id(state)]
            self.state_of |= dict.fromkeys(map(storage_id, watch.tensors), state)
            self.lasting |= {id(owner): owner for owner in watch.owners}

    def has_changed(self, states: Sequence[object]) -> bool:
        """Return whether any of these states is not as `look_at_states` found it."""
        return any(self._watches[id(state)].changed() for state in states)

    def states_with(self, storages: set[int]) -> list[object]:
        states = (self.state_of[storage] for storage in storages & self.state_of.keys())
        return [*{id(state): state for state in states}.values()]

    def describe(self, call: UsersCall) -> str:
        if not isinstance(call.place, nn.Module):
            return f"the op {getattr(call.place, 'name', '')}"
        path = self.paths.get(call.place) or type(call.place).__name__
        return path if call.role == "layer" else f"a {call.role} on {path}"
