"""Chooses the build of the kernels for this processor's instruction set, on first use."""

import ctypes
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
    "": ("amx", "avx512bf16", "avx512vnni", "avx512", "avx2", "i8mm", "neondot", "neon"),
    "avx512": ("avx512bf16", "avx512vnni", "avx512", "avx2"),
    "avx2": ("avx2",),
    "neon": ("neondot", "neon"),
    "portable": (),
}
# These have no build of their own. Each is another build, with its matrix instructions allowed.
_EXTENDS = {"amx": "avx512bf16", "i8mm": "neondot"}


@dataclass(frozen=True)
class Choice:
    library: Library | None
    reason: str


def open_library(isa: str) -> Library | None:
    """Load the build for `isa`, or return None if there is none. The processor must support it.

    A process loads a build once, so the last call decides whether it uses matrix instructions.
    """
    build, extended = _EXTENDS.get(isa, isa), isa in _EXTENDS
    for folder in _folders():
        if (path := folder / f"libboostr_{build}.so").exists():
            allow = ctypes.CDLL(str(path)).boostr_allow_matrix_instructions
            allow.restype, allow.argtypes = ctypes.c_bool, [ctypes.c_bool]
            has_them = allow(extended)
            return Library(build, path) if has_them or not extended else None
    return None


@functools.cache
def chosen() -> Choice:
    """Return the best build that the processor supports and that passes the self-test."""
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
            warnings.warn(f"{reason}, so boostr falls back to slower kernels", stacklevel=2)
        else:
            return Choice(library, f"{reason}, with {isa}" if isa in _EXTENDS else reason)
    return Choice(portable, reason)


def has_matrix_unit() -> bool:
    """Return whether torch multiplies bf16 with Intel's AMX, which beats any vector code."""
    supported = multiplies_bf16() and torch.cpu.get_capabilities().get("amx_tile")
    return bool(supported and torch.backends.mkldnn.enabled)


def multiplies_bf16() -> bool:
    """Return whether the kernels multiply bf16 natively, without converting it to fp32."""
    library = chosen().library
    return library is not None and library.isa == "avx512bf16"


def _folders() -> list[Path]:
    """Return where to look: beside this file, or for a checkout, in the installed package."""
    folders = [Path(__file__).parent]
    if not (folders[0] / "libboostr_portable.so").exists():
        installed = metadata.distributions(name="boostr")
        folders += [Path(str(found.locate_file("boostr/ops/cpu"))) for found in installed]
    return folders
