"""Runs one target under atheris: run.py TARGET [--kernels LIBRARY] [libFuzzer's arguments]."""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

HERE = Path(__file__).parent


def count_native_edges():
    """Before the kernels are opened, which then find the counting function."""
    with tempfile.TemporaryDirectory() as folder:
        build = [
            "g++",
            "-O2",
            "-shared",
            "-fPIC",
            HERE / "coverage.cpp",
            "-o",
            f"{folder}/edges.so",
        ]
        subprocess.run(build, check=True, env={"PATH": os.environ["PATH"]})
        edges = ctypes.CDLL(f"{folder}/edges.so", ctypes.RTLD_GLOBAL)
    fuzzer = ctypes.CDLL(str(next(Path(atheris.__file__).parent.glob("core_with_libfuzzer*"))))
    for function, name, size in ("8bit_counters", "counters", 1), ("pcs", "places", 16):
        start = ctypes.addressof(ctypes.c_char.in_dll(edges, name))
        ends = map(ctypes.c_void_p, (start, start + (size << 16)))
        fuzzer[f"__sanitizer_cov_{function}_init"](*ends)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--kernels", type=Path, help="a library, built with the sanitizers")
    options, others = parser.parse_known_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path[0] = str(HERE.parent)
    with atheris.instrument_imports(include=["boostr"], exclude=["boostr.ops"]):
        import boostr.checkpoint.gguf.reading
        import boostr.generation
        import boostr.training  # noqa: F401
    from boostr.ops.cpu import isa
    from boostr.ops.cpu.library import Library
    from fuzz import file_targets, native_targets

    if options.kernels:
        count_native_edges()
        library = Library(options.kernels.stem.removeprefix("libboostr_"), options.kernels)
        isa.chosen = lambda: isa.Choice(library, "--kernels")
    targets = {f.__name__: f for f in (*file_targets.TARGETS, *native_targets.TARGETS)}
    if options.target not in targets:
        parser.error(f"the targets are {', '.join(targets)}")
    targets[options.target](b"")  # makes its first samples, outside the time limit
    limits = "-max_len=64", "-len_control=0", "-timeout=20", "-rss_limit_mb=3000"
    atheris.Setup([sys.argv[0], *limits, *others], targets[options.target])
    atheris.Fuzz()


if __name__ == "__main__":
    main()
