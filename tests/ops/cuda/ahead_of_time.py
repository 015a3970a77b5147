"""Compiles the kernels for a card that need not be here: `python ahead_of_time.py 90`.

Each function `calls_*` in the folder `compiled` makes calls of real sizes on meta tensors, and each
launch compiles instead of running. To compile only some, name them, as in `scanning` or
`projecting:calls_of_experts`. It prints what each build needs, and fails if one does not fit.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

os.environ |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # read on import

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from boostr.ops.cuda import launch

# The shared memory that one program may have: on a T4, A100, RTX 4090, H100 and RTX 5090.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
AREAS = sorted(path.stem for path in Path(__file__).with_name("compiled").glob("*.py"))


def compiled(kernel, target, args, options):
    """Compile it as a launch would specialise it."""
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, *source = kernel._pack_args(backend, options, *bind(*args, **options))
    return triton.compile(ASTSource(kernel, *source), target=target, options=parsed.__dict__)


def usage(built):
    """Return the shared memory of a program, and each thread's registers and spilled bytes."""
    cubin = next(path for name, path in built.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"shared": built.metadata.shared, "registers": int(found[1]), "spilled": int(found[2])}


def chosen_calls(names):
    for area, _, only in (name.partition(":") for name in names):
        functions = vars(importlib.import_module(f"compiled.{area}"))
        yield from (functions[n] for n in ([only] if only else functions) if n.startswith("calls_"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("calls", nargs="*", default=AREAS)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--report", type=Path, help="also write the builds here, as JSON")
    given = parser.parse_args()
    target, limit = GPUTarget("cuda", given.capability, 32), SHARED_BYTES[given.capability]
    launch.capability = lambda device: given.capability  # before the modules that import these
    launch.shared_bytes = lambda device: limit
    builds = {}

    def build(kernel, *args, grid, warmup, **options):
        built, dtype = compiled(kernel, target, args, options), str(torch.get_default_dtype())
        if (built.hash, dtype) not in builds:
            found = {"kernel": f"{kernel.__module__}.{kernel.__name__}", "dtype": dtype}
            builds[built.hash, dtype] = found = found | usage(built)
            print(*(f"{key}={value}" for key, value in found.items()), flush=True)

    JITFunction.run = build
    functions = [*chosen_calls(given.calls)]
    torch.set_default_device("meta")
    for dtype in given.dtypes:
        torch.set_default_dtype(getattr(torch, dtype))
        for calls in functions:
            calls()
    if given.report:
        given.report.write_text(json.dumps([*builds.values()]))
    if large := [found for found in builds.values() if found["shared"] > limit]:
        sys.exit(f"These need more than {limit} bytes of shared memory: {large}")


if __name__ == "__main__":
    main()
