"""The residual block that every family uses."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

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

    A layer is called with x, and with the `Step` too if its `forward` has a parameter `step`.
    Raises ValueError if two layers have the same name.
    """

    def __init__(self, *branches: Branch, scale: float = 1.0) -> None:
        super().__init__()
        for name, layer in (named for branch in branches for named in branch._layers):
            if name in self._modules:
                raise ValueError(f"a block has two layers named {name}")
            self.add_module(name, layer)
        self.scale = scale
        self._branches = tuple(branch._stages for branch in branches)
        layers = self._modules.items()
        self._mixers = tuple(name for name, layer in layers if hasattr(layer, "new_state"))
        self._stepped = tuple(name for name, layer in layers if _takes_step(layer))

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> State:
        parts = [getattr(self, name).new_state(batch, max_length, dtype) for name in self._mixers]
        return parts[0] if len(parts) == 1 else JointState(tuple(parts))

    def forward(self, x: Tensor, step: Step, state: State | None) -> Tensor:
        for branch in self._branches:
            x = x + times(self._run(branch, x, step, state), self.scale)
        return x

    def _run(self, stages: _Stages, x: Tensor, step: Step, state: State | None) -> Tensor:
        for stage in stages:
            first, *others = [
                self._call(part, x, step, state)
                if isinstance(part, str)
                else self._run(part, x, step, state)
                for part in stage
            ]
            x = sum(others, first)
        return x

    def _call(self, name: str, x: Tensor, step: Step, state: Any) -> Any:
        layer = getattr(self, name)
        if name not in self._mixers:
            return layer(x, step) if name in self._stepped else layer(x)
        if state is not None and len(self._mixers) > 1:
            state = state.parts[self._mixers.index(name)]
        return layer(x, step, state)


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


def _takes_step(layer: Any) -> bool:
    if inspect.ismethod(layer.forward):
        return "step" in _parameters(layer.forward.__func__)
    return "step" in inspect.signature(layer.forward).parameters


@functools.lru_cache(64)  # reading every layer's signature takes a twentieth of a small load
def _parameters(forward: Any) -> set[str]:
    return set(inspect.signature(forward).parameters)
