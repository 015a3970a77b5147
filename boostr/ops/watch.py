"""Notices changes to a model that would make a recorded step stale."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)

# Bookkeeping that every module has and no forward pass reads.
_IRRELEVANT = vars(nn.Module()).keys() - {
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}


class Watch:
    """A snapshot of the attributes of a model's modules, and of any other objects.

    Attributes are compared by identity, and so are the items of lists, sets and dicts among them.
    Tensors are also compared by where their data lies, since `.to()` keeps a parameter's identity.
    Their values do not matter: a replay reads those afresh.
    """

    def __init__(self, model: nn.Module, others: Iterable[object]) -> None:
        modules = list(model.modules())
        views: list[Any] = [hooks.values() for hooks in _GLOBAL_HOOKS]
        for owner in chain(modules, others):
            attributes = vars(owner)
            views.append(attributes.values())
            for name, value in attributes.items():
                if isinstance(value, dict | list | set) and name not in _IRRELEVANT:
                    views.append(value.values() if isinstance(value, dict) else value)
        self._views = views
        self._sizes = list(map(len, views))
        self._items = list(chain.from_iterable(views))
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._classes = list({type(module) for module in modules})
        self._forwards = [kind.forward for kind in self._classes]

    def changed(self) -> bool:
        # This runs once a token, so the loops are left to map and all.
        try:
            return not (
                list(map(len, self._views)) == self._sizes
                and all(map(operator.is_, chain.from_iterable(self._views), self._items))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
                and [kind.forward for kind in self._classes] == self._forwards
            )
        except RuntimeError:  # a tensor has moved to another device, or has no plain storage
            return True


def python_obstacle(model: nn.Module) -> str | None:
    """Why the model's Python must run on every step, if it must. Hooks on the model itself do."""
    if any(_GLOBAL_HOOKS):
        return "a global module hook is registered"
    for name, module in model.named_modules():
        if name and (module._forward_hooks or module._forward_pre_hooks):
            return f"{name} has a hook"
        if not vars(module).get("replayable", getattr(type(module), "replayable", True)):
            return f"{name or 'the model'} sets replayable = False"
    return None
