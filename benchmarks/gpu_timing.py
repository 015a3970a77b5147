"""What the GPU benchmarks share: the card's measured limits, timers, and a profile by kernel.

Without a GPU the benchmarks are rehearsed on the CPU at tiny sizes, and their figures mean nothing.
"""

import functools
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

PRESENT = torch.cuda.is_available()
CARD = torch.device("cuda" if PRESENT else "cpu")


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=CARD)


def now() -> float:
    if PRESENT:
        torch.cuda.synchronize()
    return time.perf_counter()


@functools.cache
def _gigabyte() -> Tensor:
    return randn(1 << (28 if PRESENT else 10), dtype=torch.float32)


def device_seconds(run: Callable[[], object], repeats: int = 9) -> float:
    """The median. The card first reads other data, which clears its cache as Python gets ahead."""
    if not PRESENT:
        started = now()
        run()
        return now() - started
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(8):
            _gigabyte().sum()
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return float(statistics.median(times[1:]))


def bandwidth() -> float:
    """Bytes a second, by summing 1 GiB."""
    measured = _gigabyte().nbytes / min(device_seconds(_gigabyte().sum) for _ in range(3))
    _gigabyte.cache_clear()
    return measured


def matmul_rate(products: int) -> float:
    """FLOP/s over this many bf16 products of 8,192³ in a row. A card slows as it heats up."""
    a, b = randn(2, *[8192 if PRESENT else 16] * 2)
    seconds = device_seconds(lambda: [(a @ b).shape for _ in range(products)], 3)
    _gigabyte.cache_clear()
    return 2 * len(a) ** 3 * products / seconds


def machine() -> str:
    import triton

    name = torch.cuda.get_device_name() if PRESENT else "A rehearsal on the CPU"
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def print_profile(run: Callable[[], object], count: int = 1, lines: int = 22) -> None:
    """Print where the card's time goes in `run`, divided by `count`.

    Kernels overlap, so each is charged the time from the end of the one before to its own end.
    """
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if PRESENT else kinds.CPU]) as profile:
        run()
        now()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    wanted = ("kernel", "gpu_memcpy", "gpu_memset") if PRESENT else ("cpu_op",)
    events = sorted((e for e in events if e.get("cat") in wanted), key=lambda e: e["ts"] + e["dur"])
    spent, calls, last, before = Counter[str](), Counter[str](), events[0]["ts"], ""
    for event in events:
        name = f"{event['name'].replace('at::native::', '')[:110]} {event['args'].get('grid', '')}"
        # One kernel does all of a block's products, which only their order tells apart.
        label = f"{name} after {before[:24]}" if event["name"] == "_project" else name
        spent["(idle)"] += max(event["ts"] - last, 0)
        spent[label] += event["ts"] + event["dur"] - max(last, event["ts"])
        calls[label] += 1
        last, before = event["ts"] + event["dur"], name
    print(f"    {spent.total() / count:9.1f} µs in all")
    for label, total in spent.most_common(lines):
        print(f"    {total / count:9.1f} µs in {calls[label] / count:5.1f} calls of {label}")
