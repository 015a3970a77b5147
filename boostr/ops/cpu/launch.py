"""Allocates outputs and runs native kernels, and reports both to any recording."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.cpu import isa, memory
from boostr.ops.cpu.library import DTYPES, MAX_DIMS, RARE_DTYPES


def readable(*values: object, rare: bool = False) -> bool:
    """Return whether the native library is loaded and can read every tensor among `values`."""
    for value in values:
        if isinstance(value, Tensor) and not (
            value.is_cpu
            and value.dtype in DTYPES
            and (rare or value.dtype not in RARE_DTYPES)
            and value.layout is torch.strided
            and not value.is_nested
            and 0 < value.dim() <= MAX_DIMS
            and value.numel()
            and not value.is_neg()
            and (address := value.data_ptr())
            and not address % value.element_size()
        ):
            return False
    return isa.chosen().library is not None


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised output, all of which the kernel must write."""
    tensor = memory.activation(shape, dtype)
    if (tape := context.recording.get()) is not None:
        tape.add_temporary(tensor)
    return tensor


def launch(kernel: str, tensors: Sequence[Tensor | None], scalars: Sequence[float] = ()) -> None:
    library = isa.chosen().library
    assert library is not None
    call = library.encode(kernel, tensors, scalars)
    library.run(call)
    if (tape := context.recording.get()) is not None:
        tape.add_call(call, tensors)
