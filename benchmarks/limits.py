"""Checks two limits that take too long or too much memory for the tests. It needs Linux.

Rounding a 1 GB model to int4 as it loads must take under 600 MB. Pinned to two cores,
`boostr bench` must be within 20% of its speed when told to use two threads.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from costs import in_fresh_process, peak_bytes

import boostr

CONFIG = dict(  # 1.0 GB, in tensors of 16 MB at most
    model_type="llama",
    vocab_size=7680,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=29,
    num_attention_heads=16,
    dtype="bfloat16",
)


def _write(folder: Path) -> None:
    boostr.save(boostr.from_config(CONFIG), folder)


def _rise(folder: Path) -> int:
    load, before = boostr.load, peak_bytes()
    load(folder, quant="int4")
    return peak_bytes() - before


def loading() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(_write, Path(folder))
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        rise: int = in_fresh_process(_rise, Path(folder))
    print(f"loading {size / 1e6:.0f} MB as int4 raises the peak by {rise / 1e6:.0f} MB")
    return rise < 600e6


def threads() -> bool:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "boostr", "bench", "--json"]
    default, told = (
        json.loads(subprocess.check_output(command + flags))["decode"]["tokens_per_second"]
        for flags in ([], ["--threads", "2"])
    )
    print(f"on cores {cores}: {default:.1f} tokens/s by default, and {told:.1f} with --threads 2")
    return bool(default >= 0.8 * told)


def main() -> None:
    checks = {"loading": loading, "threads": threads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=checks, default=checks)
    if failed := [name for name in parser.parse_args().checks if not checks[name]()]:
        sys.exit(f"past the limit: {', '.join(failed)}")


if __name__ == "__main__":
    main()
