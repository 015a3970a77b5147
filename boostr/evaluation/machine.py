"""The processor, and how much of it this process may use."""

import os
import platform
from pathlib import Path

import torch

from boostr.runtime import host


def processor_name() -> str:
    for line in host.read(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.processor() or platform.machine()


def default_threads(root: Path = Path("/")) -> int:
    """The cores that affinity and a container's quota allow.

    Threads beyond a quota are paused in turn, and every barrier then waits for a paused one.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(torch.get_num_threads(), allowed or 1, *host.core_quotas(root)), 1)
