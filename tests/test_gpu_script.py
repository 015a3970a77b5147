"""benchmarks/gpu.sh names every failure, and goes on after it."""

import os
import subprocess
import sys

import pytest
import torch

import tiny

BENCHMARKS = tiny.ROOT / "benchmarks"
# Without a card, a stand-in for torch raises what a device assert would, until the process ends.
FAULTS = """
import os, sys, time, types

def poison():
    if {has_card}:
        import torch
        return torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]

    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_wrong():
    sizes = 37, 5
    assert sum(sizes) == 0, "a wrong sum"

def test_assert(): poison()
def test_after(): print("went on")
def test_crash(): os.abort()
def test_hang(): time.sleep(600)
def test_last(): print("reached the end")

def cases():
    return [(name, run) for name, run in globals().items() if name.startswith("test_")]

if __name__ == "__main__":
    from gpu_cases import run_cases
    run_cases(cases)
"""


@pytest.fixture
def faults(tmp_path):
    path = tmp_path / "test_faults.py"
    path.write_text(FAULTS.format(has_card=torch.cuda.is_available()))
    return path


def run(*command, **variables):
    environment = os.environ | {"PATIENCE": "60" if torch.cuda.is_available() else "2"} | variables
    environment = {name: value for name, value in environment.items() if "PYTEST" not in name}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"], environment["PYTEST_PLUGINS"] = (
        "1",
        "xdist.plugin",
    )
    merged = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    done = subprocess.run(command, env=environment, timeout=400, check=False, **merged)
    assert done.returncode == 1, done.stdout
    return done.stdout


def assert_all_named(output):
    failed = [line.rpartition("test_")[2] for line in output.splitlines() if line[:6] == "FAILED"]
    starts = (
        "wrong: AssertionError: a wrong sum",
        "assert: ",
        "crash: it crashed",
        "hang: it crashed",
    )
    assert len(failed) == 4, output
    assert all(any(line.startswith(start) for line in failed) for start in starts), output
    assert "sizes=[37, 5]" in output and "device-side assert" in output and "in test_hang" in output


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_no_test_hides_another(faults, tmp_path):
    variables = dict(PYTHON=sys.executable, OUT=str(tmp_path), TESTS=str(faults), WORKERS="1")
    summary = run(BENCHMARKS / "gpu.sh", "new-kernels", **variables).rpartition("Finished")[2]
    assert_all_named(written := (tmp_path / "new-kernels.txt").read_text())
    assert written.count(" passed in ") >= 2 and summary.count("new-kernels: FAILED") == 4
    late = run(BENCHMARKS / "gpu.sh", "new-kernels", LIMIT="19", **variables)
    assert late.count("new-kernels: NOT REACHED") == 6


def test_no_case_of_a_benchmark_hides_another(faults):
    assert_all_named(output := run(sys.executable, faults, PYTHONPATH=str(BENCHMARKS)))
    assert "went on" in output and "reached the end" in output
