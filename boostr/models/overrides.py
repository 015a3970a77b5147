"""Finds users' code on a module. A shortcut may skip a module's call only if there is none."""

import torch
from torch import nn

from boostr.ops.torch_internals import GLOBAL_HOOKS
from boostr.runtime.foreign import foreign_modules, is_foreign


def runs_as(module: nn.Module, forward: object) -> bool:
    """Return whether calling the module runs this function, with no override and no hook."""
    return forward_of(module) is forward and not hooks_of(module)


def forward_of(module: nn.Module) -> object:
    """Return the function behind `module.forward`, or None if that is not a bound method."""
    if torch.compiler.is_compiling() and "forward" not in module.__dict__:
        return type(module).forward  # Dynamo cannot read a method's `__func__`
    return getattr(module.forward, "__func__", None)


def hooks_of(module: nn.Module) -> list[object]:
    """Return the hooks that run in the module's forward or backward pass."""
    own = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return [hook for hooks in (*own, *backward, *GLOBAL_HOOKS) for hook in hooks.values()]


def may_pack(model: nn.Module) -> bool:
    """Return whether every layer is known to keep packed documents apart and to ignore pads."""
    return not users_code(model, unless="packable")


def users_code(model: nn.Module, unless: str = "") -> dict[str, str]:
    """Describe the user's code on each of a model's modules that has some, by the module's path.

    The attribute `unless` exempts a module. On a class, it exempts only that class's own code.
    """
    foreign, found = set(foreign_modules(model, unless)), {}
    if any(is_foreign(hook) for hooks in GLOBAL_HOOKS for hook in hooks.values()):
        found[""] = "a global hook"
    for path, module in model.named_modules():
        own, kind = vars(module), type(module).__name__
        if own.get(unless):
            continue
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if path and any(map(is_foreign, hooks)):  # the model's own hooks run around the layers
            found[path] = f"{kind}, with a hook"
        elif path and "forward" in own and is_foreign(own["forward"]):
            found[path] = f"{kind}, with its forward replaced"
        elif path in foreign:
            found[path] = kind
    return found
