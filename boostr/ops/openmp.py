"""The OpenMP runtime that torch loaded, whose threads the CPU kernels share."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

_PAUSE_SOFT = 1  # as in omp.h


@functools.cache
def function(name: str) -> Any:
    """Or None. A look-up on libtorch_cpu also searches the libraries that it is linked to."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(str(path)), name)
    return None


def _end_idle_threads() -> None:
    """A forked child has none of its parent's threads, and GNU's runtime would wait for them.

    Once they are ended, both processes start new ones when they next need any.
    """
    if pause := function("omp_pause_resource_all"):
        pause(_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads)
