"""Whose code runs when a module is called. A shortcut past it is right only if all is ours."""

from torch import nn

from boostr.runtime.foreign import foreign_modules
from boostr.runtime.watch import GLOBAL_HOOKS


def runs_as(module: nn.Module, forward: object) -> bool:
    """Whether calling the module runs this function and nobody else's code."""
    return forward_of(module) is forward and not hooks_of(module)


def forward_of(module: nn.Module) -> object:
    """The function behind its `forward`, or None if that was replaced by something unbound."""
    return getattr(module.forward, "__func__", None)


def hooks_of(module: nn.Module) -> list[object]:
    """All that run when it is called, or when gradients pass through it."""
    own = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return [hook for hooks in (*own, *backward, *GLOBAL_HOOKS) for hook in hooks.values()]


def may_pack(model: nn.Module) -> bool:
    """Whether every layer is known to keep packed documents apart, and to pass over pads."""
    return next(foreign_modules(model, "packable"), None) is None
