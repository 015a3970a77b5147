import numpy as np
import pytest
import torch

from boostr.ops.cpu import isa
from boostr.ops.cpu.launch import launch
from boostr.runtime import bandwidth

native = pytest.mark.skipif(isa.chosen().library is None, reason="needs the native kernels")


@native
@pytest.mark.parametrize("prefetch", bandwidth._PREFETCHES)
def test_the_kernel_reads_every_cache_line_once(prefetch):
    words = torch.randint(1 << 62, (3, 5, 1003), generator=torch.Generator().manual_seed(0))
    seen = torch.zeros(3, dtype=torch.int64)
    launch("read_streams", (seen, words), prefetch)
    assert seen.tolist() == np.bitwise_xor.reduce(words[..., ::8].flatten(1).numpy(), 1).tolist()


@native
def test_the_rate_is_the_bytes_read_over_the_time_taken(monkeypatch):
    read = []
    monkeypatch.setattr(bandwidth, "launch", lambda _, tensors, __: read.append(tensors[1].nbytes))
    monkeypatch.setattr(bandwidth.timeit, "timeit", lambda run, number: run() or 0.5)
    assert bandwidth.measure_bandwidth(size=1 << 24) == 2 * max(read)
    assert 0.8 < min(read) / (1 << 24) < 1


def test_without_the_native_kernels_a_sum_is_timed(monkeypatch):
    monkeypatch.setattr(isa, "chosen", lambda: isa.Choice(None, "no compiler"))
    monkeypatch.setattr(bandwidth.timeit, "repeat", lambda run, **_: [run(), 1e9])
    assert bandwidth.measure_bandwidth(size=4096) == 4  # the "time" is the count of fp32 ones
