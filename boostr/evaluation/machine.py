"""The processor, and how much of it this process may use."""

import math
import os
import platform
from pathlib import Path

import torch


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.processor() or platform.machine()


def default_threads(root: Path = Path("/")) -> int:
    """The cores that affinity and a container's quota allow.

    Threads beyond a quota are paused in turn, and every barrier then waits for a paused one.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(torch.get_num_threads(), allowed or 1, *_quotas(root)), 1)


def _quotas(root: Path) -> list[int]:
    """In cores, of this process's control groups and all above them, in versions 2 and 1."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {own, *own.parents}
    quotas = []
    for group in groups:
        unified, legacy = root / "sys/fs/cgroup" / group, root / "sys/fs/cgroup/cpu" / group
        old = f"{_read(legacy / 'cpu.cfs_quota_us')} {_read(legacy / 'cpu.cfs_period_us')}"
        for fields in _read(unified / "cpu.max").split(), old.split():
            if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
