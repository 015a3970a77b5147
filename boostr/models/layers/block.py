"""The residual block that every family uses."""

from typing import Any

import torch
from torch import Tensor, nn

from boostr.models.layers.calling import WITH_STATE, argument_count, call, checked_hidden, new_state
from boostr.models.layers.linear import times
from boostr.models.state import JointState, State
from boostr.models.step import Step


class Mixer(nn.Module):
    """A layer through which tokens see each other. Any module with `new_state` counts as one.

    `forward(x, step, state)` takes x [B, S, hidden], and advances `state` in place unless it is
    None.
    """

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> State:
        """Return the tensors that a cache holds for this layer. The cache fills them with zeros."""
        raise NotImplementedError


# A branch by its layers' names: stages in turn, each the sum of layers or of inner branches.
_Stages = tuple[tuple["str | _Stages", ...], ...]
_Calls = dict[str, tuple[nn.Module, int, State | None]]  # a layer, its argument count, its state


class Branch:
    """Layers that run one after another. Each keyword is the layer's name in the checkpoint."""

    def __init__(self, **layers: nn.Module) -> None:
        self._layers = [*layers.items()]
        self._stages: _Stages = tuple((name,) for name in layers)

    def beside(self, **layers: nn.Module) -> "Branch":
        """Return a branch where `layers` run in parallel with the last one, and add to it."""
        return self._with((*self._stages[:-1], (*self._stages[-1], *layers)), Branch(**layers))

    def plus(self, other: "Branch") -> "Branch":
        """Return a branch that gives its input to both branches, and sums their outputs."""
        return self._with(((self._stages, other._stages),), other)

    def then(self, **layers: nn.Module) -> "Branch":
        """Return a branch with more layers at its end."""
        more = Branch(**layers)
        return self._with(self._stages + more._stages, more)

    def _with(self, stages: _Stages, other: "Branch") -> "Branch":
        branch = Branch()
        branch._layers, branch._stages = self._layers + other._layers, stages
        return branch


class Block(nn.Module):
    """Computes x + scale * branch(x) for each branch in turn. Their layers become its children.

    A layer is called with x, and with the `Step` and its `State` too if its `forward` takes them.
    Raises ValueError if two layers have the same name.
    """

    splits_inside = True  # over ranks, each layer follows its own plan

    def __init__(self, *branches: Branch, scale: float = 1.0) -> None:
        super().__init__()
        for name, layer in (named for branch in branches for named in branch._layers):
            if name in self._modules:
                raise ValueError(f"a block has two layers named {name}")
            self.add_module(name, layer)
        self.scale = scale
        self._branches = tuple(branch._stages for branch in branches)
        self._names = tuple(self._modules)  # a module that is attached later is not called

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> State:
        layers = [getattr(self, name) for name in self._names]
        mixers = [layer for layer in layers if argument_count(layer) == WITH_STATE]
        parts = [new_state(mixer, batch, max_length, dtype) for mixer in mixers]
        return parts[0] if len(parts) == 1 else JointState(tuple(parts))

    def forward(self, x: Tensor, step: Step, state: State | None) -> Tensor:
        calls = self._calls(state)
        for branch in self._branches:
            out, last = _run(branch, x, step, calls), branch[-1][-1]
            if isinstance(out, tuple):
                checked_hidden(out, calls[last][0] if isinstance(last, str) else self)
            x = x + times(out, self.scale)
        return x

    def _calls(self, state: Any) -> _Calls:
        calls, mixers = {}, []
        for name in self._names:
            layer: Any = self._modules[name]
            calls[name] = layer, (count := argument_count(layer)), state
            if count == WITH_STATE:
                mixers.append(name)
        if state is not None and len(mixers) > 1:
            for name, part in zip(mixers, state.parts, strict=True):
                calls[name] = calls[name][0], WITH_STATE, part
        return calls


class ScaledBlock(Block):
    """A block whose whole output, the residual too, is multiplied by a stored `layer_scalar`."""

    layer_scalar: Tensor

    def __init__(self, *branches: Branch) -> None:
        super().__init__(*branches)
        self.register_buffer("layer_scalar", torch.ones(1))

    def initialize_weights(self, std: float) -> None:
        self.layer_scalar.fill_(1)

    def forward(self, x: Tensor, step: Step, state: State | None) -> Tensor:
        return super().forward(x, step, state) * self.layer_scalar[0]  # a scalar keeps x's dtype


def _run(stages: _Stages, x: Tensor, step: Step, calls: _Calls) -> Tensor:
    for stage in stages:
        outputs = []
        for part in stage:
            if isinstance(part, str):
                layer, count, state = calls[part]
                outputs.append(call(layer, count, x, step, state))
            else:
                outputs.append(_run(part, x, step, calls))
        x = sum(outputs[1:], outputs[0])
    return x
