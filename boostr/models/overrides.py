"""Finds users' code on a module. A shortcut may skip a module's call only if there is none."""

from torch import nn

from boostr.ops.torch_internals import GLOBAL_HOOKS
from boostr.runtime.foreign import foreign_modules


def runs_as(module: nn.Module, forward: object) -> bool:
    """Return whether calling the module runs this function, with no override and no hook."""
    return forward_of(module) is forward and not hooks_of(module)


def forward_of(module: nn.Module) -> object:
    """Return the function behind `module.forward`, or None if that is not a bound method."""
    return getattr(module.forward, "__func__", None)


def hooks_of(module: nn.Module) -> list[object]:
    """Return the hooks that run in the module's forward or backward pass."""
    own = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return [hook for hooks in (*own, *backward, *GLOBAL_HOOKS) for hook in hooks.values()]


def may_pack(model: nn.Module) -> bool:
    """Return whether every layer is known to keep packed documents apart and to ignore pads."""
    return next(foreign_modules(model, "packable"), None) is None
