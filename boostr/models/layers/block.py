"""The residual block that every family uses."""

from typing import cast

import torch
from torch import Tensor, nn

from boostr.models.cache import State
from boostr.models.step import Step


class Mixer(nn.Module):
    """A layer through which tokens see each other.

    `forward(x, step, state)` takes x [B, S, hidden], and advances `state` in place unless it is
    None.
    """

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> State:
        """The tensors that a cache must hold for this layer. The cache makes them zeros."""
        raise NotImplementedError


class Block(nn.Module):
    """x + mixer(norm(x)), then x + layer(norm(x)) for each further pair.

    The parts are given in that order, each norm first, under their names in the checkpoint.
    """

    def __init__(self, **parts: nn.Module) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        names = tuple(parts)
        self._branches = tuple(zip(names[::2], names[1::2], strict=True))

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> State:
        return cast(Mixer, getattr(self, self._branches[0][1])).new_state(batch, max_length, dtype)

    def forward(self, x: Tensor, step: Step, state: State | None) -> Tensor:
        (norm, mixer), *others = self._branches
        mixed: Tensor = getattr(self, mixer)(getattr(self, norm)(x), step, state)
        x = x + mixed
        for norm, layer in others:
            x = x + getattr(self, layer)(getattr(self, norm)(x))
        return x
