"""The private torch APIs that boostr uses, each with the reason why no public one will do.

They are gathered here so that a new version of torch has to be checked against one file.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad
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
