"""Every kernel compiles for an A100 and an H100, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiny

pytestmark = pytest.mark.toolchain


def launched_kernels():
    """Those that the source hands to `launch`, which are all that no other kernel calls."""
    found = set()
    for path in (tiny.ROOT / "boostr/ops/cuda").glob("*.py"):
        source = path.read_text()
        for name in re.findall(r"@triton.jit.*\ndef (_\w+)", source):
            if source.count(f"{name}(") == 1:
                found.add(f"boostr.ops.cuda.{path.stem}.{name}")
    return found


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 163 << 10), (90, 227 << 10)])
def test_triton_compiles_every_kernel(capability, shared_bytes, tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only takes time
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), str(capability)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    builds = json.loads(done.stdout)
    assert builds.keys() >= launched_kernels() and len(builds) >= 20
    for name, each in builds.items():
        assert max(shared for _, shared in each) <= shared_bytes, name
        assert len({dtype for dtype, _ in each}) == 3, name
