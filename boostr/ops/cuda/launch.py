"""Launches Triton kernels, with helpers for their grids and arguments."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from boostr.ops import context

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter rounds to bf16 wrongly, and cannot multiply matrices of it.
FLOATS = (torch.float32, torch.float16, *([] if INTERPRETED else [torch.bfloat16]))
_OTHERS = (torch.int64, torch.int32, torch.bool)


class LaunchError(RuntimeError):
    """A kernel did not compile, or the GPU could not start it."""


def readable(tensors: list[Tensor], also: tuple[torch.dtype, ...] = ()) -> bool:
    """Return whether the kernels can read these. CPU tensors need the interpreter and a request."""
    dtypes = FLOATS + _OTHERS + also
    on_cpu = INTERPRETED and context.requested_backend() == "cuda"
    return bool(tensors) and all(
        (tensor.is_cuda or (on_cpu and tensor.is_cpu))
        and tensor.dtype in dtypes
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        for tensor in tensors
    )


@functools.cache
def capability(device: torch.device) -> int:
    """Return the compute capability, such as 90 for Hopper, or 0 if this is no NVIDIA GPU."""
    if INTERPRETED or device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def lacks_tensor_cores(device: torch.device) -> bool:
    """Before Ampere, Triton multiplies tiles in registers, so only small tiles fit."""
    return 0 < capability(device) < 80


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """Return the shared memory that one program may have. The interpreter acts as an H100."""
    if INTERPRETED or device.type != "cuda":
        return 227 << 10
    index = torch.cuda.current_device() if device.index is None else device.index
    return int(triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"])


def view(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """Return the tensor followed by its strides, which is what `language.at` takes."""
    return None if tensor is None else (tensor, *tensor.stride())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, least: int) -> int:
    """Return the smallest power of two that covers `size`, but at least `least`."""
    return max(1 << (size - 1).bit_length(), least)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch on the current stream of the first argument's device, or raise LaunchError.

    Only `grid[0]` may exceed 65,535. A kernel with the parameter HOPPER may start before the
    previous one has finished, so it must call `language.wait` before any load or store.
    """
    device = (args[0][0] if isinstance(args[0], tuple) else args[0]).device
    if "HOPPER" in kernel.arg_names:
        options["HOPPER"] = capability(device) >= 90
        if options["HOPPER"]:
            options["launch_pdl"] = True
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[grid](*args, **options)
    except Exception as error:  # Triton's failures share no class
        raise LaunchError(f"{type(error).__name__}: {error}") from error
