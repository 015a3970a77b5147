"""Finds users' code that could tell if the wrapper rearranged transformers' batch."""

from typing import Any

from torch import Tensor, nn

from boostr.ops.torch_internals import GLOBAL_HOOKS

_TRAINERS = "boostr", "trl", "accelerate", "torch"  # their patches do not affect generation


def require_gradient(module: nn.Module, inputs: object, output: Tensor) -> None:
    """A hook for the embedding. Unlike transformers' own, boostr knows it to be harmless."""
    output.requires_grad_(True)


def has_hooks(model: nn.Module) -> bool:
    tables = [*GLOBAL_HOOKS]
    for module in model.modules():
        tables += module._forward_hooks, module._forward_pre_hooks
    return any(hook is not require_gradient for table in tables for hook in table.values())


def is_users(method: Any) -> bool:
    """Whether a patch, or anything that it wraps, was written outside the training libraries."""
    function = getattr(method, "__func__", method)
    # Not `__module__`, which `functools.wraps` copies from the function that a patch replaces.
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] not in _TRAINERS or (inner is not None and is_users(inner))
