"""Which dtypes a device computes fast in."""

import torch

from boostr.ops import context
from boostr.ops.cpu import isa


def fastest_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """bf16 or fp32, for a model whose weights are `stored`."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu" and context.requested_backend() in (None, "cpu"):
        # The kernels widen bf16 at next to no cost, so a second copy would gain nothing.
        widens = stored == torch.bfloat16 and isa.chosen().library is not None
        native = widens or isa.multiplies_bf16()
    else:
        native = False
    return torch.bfloat16 if native else torch.float32


def multiplies_fp8(device: torch.device) -> bool:
    """Whether it has FP8 tensor cores, as NVIDIA's cards have since Ada and Hopper."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)
