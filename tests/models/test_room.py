"""What cannot fit in memory is refused before it is allocated."""

import re

import pytest
import torch

import boostr
import zoo
from boostr.quant.surgery import dequantize
from boostr.runtime import host, memory


@pytest.fixture
def free(monkeypatch):
    monkeypatch.setattr(memory, "_SURELY_FITS", 0)
    return lambda size: monkeypatch.setattr(host, "free_memory", lambda: size)


def test_a_model_too_large_for_any_machine_is_refused():
    config = zoo.values("mixtral", hidden_size=1 << 16, intermediate_size=1 << 20)
    with pytest.raises(MemoryError, match=r"the model needs 6,\d{3}\.\d GB, but cpu has .* free"):
        boostr.from_config(config)


def test_the_option_that_is_offered_fits(free, tmp_path):
    model = zoo.model("mixtral", hidden_size=256, intermediate_size=512)
    boostr.save(model, tmp_path)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for share, key, value in (
        (0.6, "dtype", "bfloat16"),
        (0.3, "quant", "int8"),
        (0.2, "quant", "int4"),
    ):
        free(int(size * share))
        with pytest.raises(
            MemoryError, match=rf'needs 14 MB.*; with {key}="{value}" .* needs \d MB'
        ):
            boostr.load(tmp_path)
        boostr.load(tmp_path, **{key: value})
    free(size // 10)
    with pytest.raises(MemoryError, match=r'even with quant="int4".*smaller model'):
        boostr.load(tmp_path)
    with pytest.raises(MemoryError, match=r"in int8 needs 4 MB.*load\("):
        boostr.quantize(model, "int8")
    free(size // 2)
    with pytest.raises(MemoryError, match="dequantising the model needs 11 MB"):
        dequantize(boostr.load(tmp_path, quant="int8"))
    assert boostr.load(tmp_path, device="meta").device.type == "meta"


@pytest.mark.parametrize("name", ["qwen2", "falcon_h1"])
def test_the_cache_that_is_offered_fits(free, name):
    model = zoo.model(name)
    free(3_000_000)
    with pytest.raises(MemoryError, match="a cache for 8 rows of 5,000 tokens needs") as caught:
        model.new_cache(8, 5000)
    length, rows = map(
        int, re.search(r"max_length=(\d+) or a batch of (\d+)", str(caught.value)).groups()
    )
    model.new_cache(rows, 5000)
    with pytest.raises(MemoryError):
        model.new_cache(8, length).fork(max_length=length + 1)


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({}, 9216),
        ({"a/memory.max": "max", "a/memory.current": "5"}, 9216),
        (
            {
                "a/memory.max": "5000",
                "a/memory.current": "3000",
                "a/memory.swap.max": "0",
                "a/memory.stat": "anon 2500\nactive_file 200\ninactive_file 300",
            },
            2500,
        ),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "3000"}, 3024),
    ],
)
def test_free_memory_is_within_a_containers_limit(files, want, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemAvailable: 8 kB\nSwapFree: 1 kB", "proc/self/cgroup": "0::/a/b"}
    assert host.free_memory(tmp_path) is None
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.free_memory(tmp_path) == want


def test_a_gpu_that_runs_out_despite_the_check_raises_memory_error(monkeypatch):
    """The runners make do with fewer rows after a MemoryError, and after nothing else."""

    def zeros(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = boostr.from_config(zoo.values("llama"), device="meta")
    monkeypatch.setattr(torch, "zeros", zeros)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        model.new_cache(1, 9)
