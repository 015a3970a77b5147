"""Allocates weights and caches, and checks beforehand that they will fit."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from boostr.ops.cpu import memory
from boostr.ops.cpu.memory import Specs as Specs
from boostr.ops.cpu.memory import end_training as end_training  # for `Module.eval()` to call
from boostr.runtime import host

_CPU = torch.device("cpu")
_PROCESS = Path("/proc/self")
_SURELY_FITS = 64 << 20  # bytes; up to this size, asking the system is not worth the time


def require_memory(what: str, size: int, device: torch.device, hint: Callable[[int], str]) -> None:
    """Raise MemoryError unless `size` bytes fit on `device`.

    The message names `what` needs them, and ends with the advice that `hint(free_bytes)` returns.
    Without this check, Linux would grant the memory and kill the process once it was used.
    """
    if size > _SURELY_FITS and (free := free_memory(device)) is not None and size > free:
        needed, available = format_size(size), format_size(free)
        raise MemoryError(f"{what} needs {needed}, but {device} has {available} free; {hint(free)}")


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that can still be allocated on `device`, or None if that is unknown."""
    if device.type == "cuda" and torch.cuda.is_available():
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = host.free_memory() if device.type == "cpu" else None
    return None if free is None else min([free, *_left_under_ulimits()])


def _left_under_ulimits() -> Iterator[int]:
    """Yield the bytes that `ulimit -v` and `ulimit -d` still allow, where they are set (Linux)."""
    limits = host.read(_PROCESS / "limits")
    for limited, counted in ("address space", "VmSize"), ("data size", "VmData"):
        if limit := re.search(rf"Max {limited} +(\d+)", limits):
            used = re.search(rf"{counted}:\s*(\d+)", host.read(_PROCESS / "status"))
            yield max(int(limit[1]) - (1024 * int(used[1]) if used else 0), 0)


def format_size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def allocate(specs: Specs, device: torch.device = _CPU) -> list[Tensor]:
    """Return a zero tensor for each (shape, dtype). On the CPU, large ones use huge pages."""
    return allocate_releasable(specs, device)[0]


def allocate_releasable(
    specs: Specs, device: torch.device
) -> tuple[list[Tensor], Callable[[], None] | None]:
    """Like `allocate`, with a function that frees the CPU pages of tensors that are zero again."""
    if device.type == "cpu":
        return memory.zeros(specs)
    try:
        return [torch.zeros(tuple(size), dtype=dtype, device=device) for size, dtype in specs], None
    except torch.OutOfMemoryError as error:
        # `free_memory` also counts torch's idle blocks, which may be too small, or be a graph's.
        reason = str(error)
    raise MemoryError(reason)  # out here, it holds none of the tensors that did fit


def has_lazy_pages(device: torch.device) -> bool:
    """Return whether the parts of a tensor that were never written take no memory."""
    return device.type == "cpu" and memory.HAS_LAZY_PAGES


def allocate_lazily(
    specs: memory.Specs, *, huge: bool
) -> tuple[list[Tensor], Callable[..., None] | None]:
    """Like `allocate_releasable`, for CPU tensors that together may be larger than the memory.

    It needs `has_lazy_pages`. The function can also free just the pages of a contiguous view.
    """
    return memory.zeros(specs, huge=huge, reserves=False)
