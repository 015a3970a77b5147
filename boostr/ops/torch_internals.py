"""The private torch APIs that boostr uses, each with the reason why no public one will do.

They are gathered here so that a new version of torch has to be checked against one file.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as nn_module
from torch.utils._python_dispatch import TorchDispatchMode

# Every op asks this. `torch.is_autocast_enabled(x.device.type)` takes four times as long.
any_autocast_enabled = torch._C._is_any_autocast_enabled

# Nothing public tells a function which autograd node's backward pass has called it.
current_autograd_node = torch._C._current_autograd_node

# The public way to choose flash attention, `sdpa_kernel`, sets flags for the whole process.
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention

# Nothing public suspends the active modes, which a recording must do while a kernel runs.
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch


def version_of(tensor: Tensor) -> int:
    """Return how often `tensor` was written in place. torch publishes only the increment."""
    return tensor._version


def torch_is_intercepted(own_modes: int = 0) -> bool:
    """Return whether a tracer or a transform must see torch ops, which a kernel would hide."""
    return (  # only the JIT's tracer has a public test
        torch._C._len_torch_dispatch_stack() > own_modes
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or forward_ad._current_level >= 0
    )


class ThreadDispatchMode(TorchDispatchMode):
    """A dispatch mode that skips its base's process-wide flags, on which threads would race."""

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes over a second


# If a module has this attribute, calling the module calls it instead. `module.compile()` sets it.
# The public hooks cannot skip a module's `forward`, and a global one would affect every thread.
CALL_OVERRIDE = "_compiled_call_impl"

# Nothing public lists a module's hooks, or runs them without its `forward`.
GLOBAL_HOOKS = nn_module._global_forward_hooks, nn_module._global_forward_pre_hooks


def call_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a module with its hooks, whatever its `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or nn_module._global_forward_hooks)


def has_hooks_for_errors(module: nn.Module) -> bool:
    """Return whether a hook was registered with `always_call`, to run even if `forward` raises."""
    return bool(
        module._forward_hooks_always_called or nn_module._global_forward_hooks_always_called
    )


def run_pre_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the args and kwargs that the module's `forward` gets after its pre-hooks."""
    hooks = *nn_module._global_forward_pre_hooks.items(), *module._forward_pre_hooks.items()
    for number, hook in hooks:
        if number in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def run_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
    """Return what the module's forward hooks make of its output."""
    for number, hook in (*nn_module._global_forward_hooks.items(), *module._forward_hooks.items()):
        takes_kwargs = (
            number in module._forward_hooks_with_kwargs
            or number in nn_module._global_forward_hooks_with_kwargs
        )
        changed = hook(module, args, kwargs, out) if takes_kwargs else hook(module, args, out)
        out = out if changed is None else changed
    return out
