"""One build of the C++ kernels, and the encoding of calls to it."""

import contextlib
import ctypes
import functools
import itertools
import os
import struct
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boostr.ops.cpu import memory

# The same numbers as in csrc/runtime/tensor.h.
DTYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int64: 3,
    torch.int32: 4,
    torch.bool: 5,
    torch.float64: 6,
    torch.float8_e4m3fn: 7,
    torch.float8_e5m2: 7,
    torch.int8: 7,
}
RARE_DTYPES = torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8  # few take these
MAX_DIMS = 5
_OMP_PAUSE_SOFT = 1  # as in omp.h

_SIGNATURES = {
    "supports": (ctypes.c_bool, c_char_p),
    "use_openmp": (None, c_void_p, c_void_p, c_void_p),
    "kernel_name": (c_char_p, c_int64),
    "run": (c_char_p, c_char_p, c_int64, c_int64),
    "new_plan": (c_char_p, c_char_p, c_int64, c_char_p, c_int64, c_void_p),
    "run_plan": (c_char_p, c_void_p, c_int64, c_void_p),
    "plan_barriers": (c_int64, c_void_p),
    "free_plan": (None, c_void_p),
}


class Library:
    """A loaded build. Calls release the GIL, and use up to `torch.get_num_threads()` threads."""

    def __init__(self, isa: str, path: Path) -> None:
        self.isa = isa
        self._c = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._c, f"boostr_{name}")
            function.restype, function.argtypes = result, arguments
        names = itertools.takewhile(bool, map(self._c.boostr_kernel_name, itertools.count()))
        self._numbers = {name.decode(): number for number, name in enumerate(names)}
        self.share_threads(True)
        make_fork_safe()

    def supports(self, isa: str) -> bool:
        return bool(self._c.boostr_supports(isa.encode()))

    def share_threads(self, share: bool) -> None:
        """Run on torch's OpenMP threads if it has any, or else on a private pool."""
        names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
        entries = [_openmp_function(name) for name in names]
        share = share and all(entries)
        self.threading = "torch's OpenMP" if share else "a private pool"
        self._c.boostr_use_openmp(*entries if share else (None, None, None))

    def encode(
        self, kernel: str, tensors: Sequence[Tensor | None], scalars: Sequence[float]
    ) -> bytes:
        """Encode a call as 8-byte words: the kernel's number, two counts, tensors, and doubles.

        A tensor is its rank, dtype, address, sizes and strides. An absent one is a single 0.
        """
        words = [self._numbers[kernel], len(tensors), len(scalars)]
        for tensor in tensors:
            if tensor is None:
                words.append(0)
            else:
                shape = tensor.shape
                words += (len(shape), DTYPES[tensor.dtype], tensor.data_ptr())
                words += shape
                words += tensor.stride()
        return struct.pack(f"{len(words)}q{len(scalars)}d", *words, *scalars)

    def run(self, calls: bytes) -> None:
        _raise(self._c.boostr_run(calls, len(calls) // 8, _threads()))


class NativeCalls:
    """Encoded calls that are checked once and can then run many times. It owns no tensors."""

    def __init__(self, library: Library, calls: bytes, temporaries: list[tuple[int, int]]) -> None:
        """`temporaries` are address ranges that only these calls use, which get new memory."""
        self._c, self._handle = library._c, c_void_p()
        ranges = struct.pack(f"{2 * len(temporaries)}Q", *itertools.chain(*temporaries))
        result = ctypes.byref(self._handle)
        _raise(self._c.boostr_new_plan(calls, len(calls) // 8, ranges, len(temporaries), result))
        # Not at exit, when a daemon thread may still be running the calls.
        weakref.finalize(self, self._c.boostr_free_plan, self._handle).atexit = False

    @property
    def barriers(self) -> int:
        return int(self._c.boostr_plan_barriers(self._handle))

    def run(self, seconds: "ctypes.Array[ctypes.c_double] | None" = None) -> None:
        """Run the calls, and add the time that each takes to its entry of `seconds`."""
        _raise(self._c.boostr_run_plan(self._handle, _threads(), seconds))


def _threads() -> int:
    """Return the thread count, negated to let the library use fewer on a busy machine.

    In training the count is fixed, because the last bits of the gradients depend on it.
    """
    return torch.get_num_threads() if memory.is_training() else -torch.get_num_threads()


def _raise(error: bytes | None) -> None:
    if error == b"out of memory":
        raise MemoryError("a CPU kernel could not get its working memory")
    if error is not None:
        raise ValueError(error.decode())


@functools.cache
def make_fork_safe() -> None:
    """End OpenMP's idle threads before every fork. Both processes then start new ones as needed.

    A forked child has none of its parent's threads, and GNU's runtime would wait for them forever.
    """
    if hasattr(os, "register_at_fork") and (pause := _openmp_function("omp_pause_resource_all")):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))


def _openmp_function(name: str) -> Any:
    """Return a function of the OpenMP runtime that torch is linked to, or None."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(str(path)), name)
    return None
