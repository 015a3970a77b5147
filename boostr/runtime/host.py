"""The cores and memory that Linux lets this process use. On other systems nothing is known."""

import math
from pathlib import Path


def core_quotas(root: Path) -> list[int]:
    """Return the CPU quota, in cores, of this process's cgroups and their ancestors (v1 and v2)."""
    quotas = []
    for unified, legacy in _control_groups(root, "cpu"):
        old = f"{read(legacy / 'cpu.cfs_quota_us')} {read(legacy / 'cpu.cfs_period_us')}"
        for fields in read(unified / "cpu.max").split(), old.split():
            if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return quotas


def free_memory(root: Path = Path("/")) -> int | None:
    """Return the free bytes within any cgroup's limit, counting swap and droppable page cache."""
    machine = _table(root / "proc/meminfo")
    if "MemAvailable" not in machine:
        return None
    swap = 1024 * machine.get("SwapFree", 0)
    available = [1024 * machine["MemAvailable"]]
    for unified, legacy in _control_groups(root, "memory"):
        for folder, names, prefix in (
            (unified, ("memory.max", "memory.current"), ""),
            (legacy, ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
        ):
            limit, used = (read(folder / name).strip() for name in names)
            if limit.isdigit() and used.isdigit():
                counts = _table(folder / "memory.stat")
                files = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                available.append(max(int(limit) - int(used) + files, 0))
        if (allowed := read(unified / "memory.swap.max").strip()).isdigit():
            swap = min(swap, int(allowed))
    return min(available) + swap


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _control_groups(root: Path, controller: str) -> list[tuple[Path, Path]]:
    """Return the v2 and v1 folders of this process's cgroups and their ancestors."""
    groups, top = {Path()}, root / "sys/fs/cgroup"
    for line in read(root / "proc/self/cgroup").splitlines():
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {own, *own.parents}
    return [(top / group, top / controller / group) for group in groups]
