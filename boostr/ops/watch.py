"""Notices changes to a model that would make a recorded step stale."""

import operator
from collections.abc import Iterable, Iterator, Sized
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
        self._containers: list[Sized] = [*_GLOBAL_HOOKS]
        self._dicts: list[dict[str, Any]] = []  # with `_names`, each attribute's place
        self._names: list[str] = []
        self._views: list[Iterable[Any]] = []
        for owner in chain(modules, others):
            attributes = vars(owner)
            self._containers.append(attributes)
            for name in attributes.keys() - _IRRELEVANT:
                self._dicts.append(attributes)
                self._names.append(name)
                if isinstance(value := attributes[name], dict | list | set):
                    self._containers.append(value)
                    if value:
                        self._views.append(value.values() if isinstance(value, dict) else value)
        self._sizes = list(map(len, self._containers))
        self._items = list(self._current())
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._classes = list({type(module) for module in modules})
        self._forwards = [kind.forward for kind in self._classes]

    def _current(self) -> Iterator[Any]:
        return chain(map(dict.get, self._dicts, self._names), chain.from_iterable(self._views))

    def changed(self) -> bool:
        # This runs once a token, so the loops are left to map and all.
        try:
            return not (
                list(map(len, self._containers)) == self._sizes
                and all(map(operator.is_, self._current(), self._items))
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
