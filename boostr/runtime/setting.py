"""What decides, apart from the model and its inputs, which kernels a pass runs."""

import torch

from boostr.ops import context, registry
from boostr.ops.torch_internals import any_autocast_enabled, torch_is_intercepted


def op_setting() -> object:
    """Return a value that differs wherever a step recorded on this thread might not hold."""
    return (
        context.requested_backend(),
        registry.revision,
        any_autocast_enabled(),
        torch_is_intercepted(),
        torch.is_inference_mode_enabled(),
    )
