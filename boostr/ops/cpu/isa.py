"""Chooses the library for this processor, on first use."""

import functools
import os
import warnings
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from boostr.ops.cpu import memory
from boostr.ops.cpu.library import Library
from boostr.ops.cpu.selftest import disagreement

# What each value of BOOSTR_CPU_ISA allows, the best first.
_ALLOWED = {
    "": ("avx512bf16", "avx512vnni", "avx512", "avx2", "neondot", "neon"),
    "avx512": ("avx512bf16", "avx512vnni", "avx512", "avx2"),
    "avx2": ("avx2",),
    "neon": ("neondot", "neon"),
    "portable": (),
}


@dataclass(frozen=True)
class Choice:
    library: Library | None
    reason: str


def open_library(isa: str) -> Library | None:
    """The library for an instruction set, if it was built. Open only one that can run here."""
    name = f"libboostr_{isa}.so"
    for folder in _folders():
        if (folder / name).exists():
            return Library(isa, folder / name)
    return None


@functools.cache
def chosen() -> Choice:
    cap = os.environ.get("BOOSTR_CPU_ISA", "").strip().lower()
    if cap not in _ALLOWED:
        names = ", ".join(sorted(filter(None, _ALLOWED)))
        raise ValueError(f"unknown BOOSTR_CPU_ISA {cap!r}: use one of {names}")
    try:
        portable, reason = open_library("portable"), "boostr was installed without a C++ compiler"
    except OSError as error:
        portable, reason = None, f"boostr's CPU kernels cannot be loaded ({error})"
    if portable is None:
        warnings.warn(f"{reason}, so ops run on their slower PyTorch references", stacklevel=2)
        return Choice(None, reason)

    memory.begin_inference()
    reason = f"the best that BOOSTR_CPU_ISA={cap} allows" if cap else "the best for this processor"
    for isa in filter(portable.supports, _ALLOWED[cap]):
        if (library := open_library(isa)) is None:
            reason = f"the {isa} kernels were not built"
        elif kernel := disagreement(library, portable):
            reason = f"the {isa} build of {kernel} disagrees with the portable one"
            warnings.warn(f"{reason}, so boostr steps down to slower kernels", stacklevel=2)
        else:
            return Choice(library, reason)
    return Choice(portable, reason)


def has_matrix_unit() -> bool:
    """Whether torch multiplies bf16 on Intel's AMX tiles, which no vector code can match."""
    supported = getattr(torch.cpu, "_is_amx_tile_supported", bool)
    return multiplies_bf16() and bool(torch.backends.mkldnn.enabled and supported())


def multiplies_bf16() -> bool:
    """Whether bf16 has instructions of its own here, and is not widened to fp32 first."""
    library = chosen().library
    return library is not None and library.isa == "avx512bf16"


def _folders() -> list[Path]:
    """Beside this file; or in the environment, if this file is in a checkout and they are not."""
    folders = [Path(__file__).parent]
    if not (folders[0] / "libboostr_portable.so").exists():
        installed = metadata.distributions(name="boostr")
        folders += [Path(str(found.locate_file("boostr/ops/cpu"))) for found in installed]
    return folders
