import os

import pytest
import torch

from boostr.evaluation.report import default_threads

CGROUP = "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "cores", "want"),
    [
        ({f"{CGROUP}/cpu.max": "200000 100000\n"}, 64, 2),
        ({f"{CGROUP}/cpu.max": "50000 100000\n"}, 64, 1),
        ({f"{CGROUP}/cpu.max": "max 100000\n"}, 6, 6),
        ({"proc/self/cgroup": "0::/a/b\n", f"{CGROUP}/a/cpu.max": "300000 100000"}, 64, 3),
        (
            {
                f"{CGROUP}/cpu/cpu.cfs_quota_us": "400000\n",
                f"{CGROUP}/cpu/cpu.cfs_period_us": "100000\n",
            },
            64,
            4,
        ),
        (
            {
                f"{CGROUP}/cpu/cpu.cfs_quota_us": "-1\n",
                f"{CGROUP}/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
            2,
        ),
    ],
)
def test_threads_follow_affinity_and_the_quota(tmp_path, monkeypatch, files, cores, want):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    assert default_threads(tmp_path) == want
