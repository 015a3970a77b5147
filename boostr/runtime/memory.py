"""Host memory for large tensors: anonymous, zeroed on first touch, in huge pages if allowed.

Decoding streams every weight once a token, and with 4 KiB pages it waits on address translation.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from boostr.runtime import host

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_CPU = torch.device("cpu")
_CAN_MAP = hasattr(mmap, "MAP_ANONYMOUS")
_SURELY_FITS = 64 << 20  # bytes; not worth asking the system about


def require_room(what: str, size: int, device: torch.device, hint: Callable[[int], str]) -> None:
    """Raises MemoryError, with the `hint` for the bytes that are free, unless `size` bytes fit.

    Linux would grant them anyway, and kill the process when it came to use them.
    """
    if size > _SURELY_FITS and (free := free_memory(device)) is not None and size > free:
        raise MemoryError(
            f"{what} needs {in_units(size)}, but {device} has {in_units(free)} free; {hint(free)}"
        )


def free_memory(device: torch.device) -> int | None:
    """In bytes, if it is known."""
    if device.type == "cuda" and torch.cuda.is_available():
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return host.free_memory() if device.type == "cpu" else None


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def allocate(
    specs: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device = _CPU
) -> list[Tensor]:
    """A zero tensor for each (shape, dtype). On the CPU they lie side by side in one mapping.

    Most weights are smaller than a huge page, so they must share pages to get any. Each tensor
    still has a storage of its own, and gives its pages back when that is freed.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    total = sum(_round_up(size, _CACHE_LINE) for size in sizes)
    if device.type != "cpu" or not _CAN_MAP or total < _HUGE_PAGE // 8:
        return [torch.zeros(tuple(shape), dtype=dtype, device=device) for shape, dtype in specs]
    try:
        mapping = mmap.mmap(-1, total + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {total / 1e9:.1f} GB of memory") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    offset = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    tensors = []
    for (shape, dtype), size in zip(specs, sizes, strict=True):
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if size:
            window = memoryview(mapping)[offset : offset + size]
            weakref.finalize(window, _release, mapping, offset, offset + size).atexit = False
            tensor.set_(torch.frombuffer(window, dtype=dtype).untyped_storage())
        tensors.append(tensor.resize_(tuple(shape)))
        offset += _round_up(size, _CACHE_LINE)
    return tensors


def _release(mapping: mmap.mmap, start: int, end: int) -> None:
    start, end = _round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
    if start < end:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
