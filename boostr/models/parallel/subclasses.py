"""Runs code around a layer's `forward`, by giving the layer a subclass of its own class.

A wrapper would rename the layer's tensors, and a hook would take the step out of replay.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def give_subclass(layer: nn.Module, run: Callable[..., Tensor]) -> None:
    """Make `layer(x, ...)` call `run(layer, its old forward, x, ...)`. That is `layer._split`."""
    kind: type = type(layer)
    layer.__class__ = _subclass(kind)
    vars(layer)["_split"] = run


@functools.cache
def _subclass(kind: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(kind.forward)  # a block reads the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._split(self, functools.partial(kind.forward, self), *args, **kwargs)

    def reduced(self: nn.Module, protocol: int) -> tuple[object, ...]:
        """Let pickle get past the class, which it cannot import, to the group's clear refusal."""
        return _blank, (kind,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduced, "__module__": kind.__module__}
    if getattr(kind, "loss_forward", None) is kind.forward:
        members["loss_forward"] = forward
    return type(f"Split{kind.__name__.lstrip('_')}", (kind,), members)


def _blank(kind: type) -> nn.Module:
    return object.__new__(_subclass(kind))
