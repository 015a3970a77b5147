"""Every kernel compiles for five generations of card, and fits each one's shared memory."""

import json
import re
import subprocess
import sys
from collections import defaultdict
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
            if len(re.findall(rf"\b{name}\(", source)) == 1:
                found.add(f"boostr.ops.cuda.{path.stem}.{name}")
    return found


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
def test_triton_compiles_every_kernel(capability, tmp_path):
    """Triton's own cache keeps the builds, so a second run compiles only what has changed."""
    pytest.importorskip("triton")
    script, report = Path(__file__).with_name("ahead_of_time.py"), tmp_path / "builds.json"
    subprocess.run([sys.executable, script, str(capability), "--report", report], check=True)
    dtypes = defaultdict(set)
    for build in json.loads(report.read_text()):
        dtypes[build["kernel"]].add(build["dtype"])
    unused = {"boostr.ops.cuda.quantized._few_rows"} if capability == 75 else set()  # for cuBLAS
    assert launched_kernels() - dtypes.keys() == unused and len(dtypes) >= 20
    assert [name for name, each in dtypes.items() if len(each) != 3] == []
