"""What models and tools need to know about the backends, which they do not import."""

import torch

from boostr.ops import context
from boostr.ops.cpu import isa
from boostr.ops.cpu.forward import FEW_ROWS
from boostr.ops.cpu.library import make_fork_safe as make_fork_safe  # for a new model to call


def fastest_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Return the faster of bf16 and fp32 on `device`, for weights whose dtype is `stored`."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu" and context.requested_backend() in (None, "cpu"):
        # The kernels convert bf16 to fp32 almost for free, so an fp32 copy would be no faster.
        widens = stored == torch.bfloat16 and isa.chosen().library is not None
        native = widens or isa.multiplies_bf16()
    else:
        native = False
    return torch.bfloat16 if native else torch.float32


def rounds_tokens_alike(device: torch.device, tokens: int) -> bool:
    """Return whether a token gets the same bits in every pass of up to so many `tokens`."""
    return (
        device.type == "cpu"
        and tokens <= FEW_ROWS
        and context.requested_backend() in (None, "cpu")
        and isa.chosen().library is not None
        and not torch.is_autocast_enabled("cpu")
    )


def captures_graphs(device: torch.device) -> bool:
    """Return whether a step is recorded as a CUDA graph, which takes as long as about 50 steps."""
    return device.type == "cuda" or context.requested_backend() == "cuda"


def cpu_kernel_report() -> dict[str, str | None]:
    """Return which build of the CPU kernels is in use, why, and which threads run it."""
    choice = isa.chosen()
    return {
        "instruction_set": choice.library.isa if choice.library else None,
        "instruction_set_reason": choice.reason,
        "thread_pool": choice.library.threading if choice.library else None,
    }
