"""Builds that this processor does not run by itself: other processors, and sanitizers.

They take minutes and need tools from the system, so they run only with `-m toolchain`.
"""

import contextlib
import ctypes
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import boostr
import tiny
from boostr import ops
from boostr.ops import integer
from boostr.ops.checking import assert_close
from boostr.ops.cpu import isa, selftest
from boostr.ops.cpu.library import Library

pytestmark = pytest.mark.toolchain
ROOT = Path(__file__).parents[2]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86")


def build(folder, name, *options):
    configure = ["-S", ROOT, "-B", folder, f"-DBOOSTR_ISAS={name}", "-DCMAKE_CXX_FLAGS=-Werror"]
    subprocess.run(["cmake", *configure, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / f"libboostr_{name}.so"


def run_op_tests(library, *options, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "tests/ops", f"--kernels={library}"]
    command += ["--ignore=tests/ops/cuda", *options]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=False).returncode


class Remote(Library):
    """A library in another process, which `remote.cpp` serves."""

    def __init__(self, process):
        self.isa, self._process = "remote", process
        self.supported = process.stdout.readline().decode().split()
        self._numbers = {n: i for i, n in enumerate(process.stdout.readline().decode().split())}

    def encode(self, kernel, tensors, scalars):
        storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
        self._buffers = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return super().encode(kernel, tensors, scalars)

    def run(self, calls):
        self._send(struct.pack("q", len(self._buffers)))
        for start, size in self._buffers.items():
            self._send(ctypes.string_at(start, size))
        words = memoryview(bytearray(calls)).cast("q")
        originals = words.tolist()
        for (start, size), moved in zip(
            self._buffers.items(), memoryview(self._receive()).cast("q"), strict=True
        ):
            for i, word in enumerate(originals):
                words[i] += (moved - start) * (start <= word < start + size)
        self._send(words.tobytes())
        assert self._receive() == b""
        for start, size in self._buffers.items():
            ctypes.memmove(start, self._receive(), size)

    def _send(self, content):
        self._process.stdin.write(struct.pack("q", len(content)) + content)
        self._process.stdin.flush()

    def _receive(self):
        return self._process.stdout.read(*struct.unpack("q", self._process.stdout.read(8)))


@contextlib.contextmanager
def emulated(emulator, compiler, library, folder):
    source, server = Path(__file__).with_name("remote.cpp"), folder / "remote"
    subprocess.run([compiler, "-std=c++17", source, "-o", server, "-ldl", "-pthread"], check=True)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([*emulator, server, library], **pipes) as process:
        yield Remote(process)


def check_integer_products(library, monkeypatch):
    """Every format is right, and has the same bits in a panel as when it streams."""
    monkeypatch.setattr(isa, "chosen", lambda: isa.Choice(library, "a test"))
    for name, layout in integer.format_layouts(53, 300):
        weight = *integer.random_format(name, layout["shape"], layout["group_size"]), None
        x = integer.roundable(torch.float32, 49, layout["shape"][1], name)[0]
        with ops.trace() as calls:
            few = torch.cat([integer.int_linear(t, *weight, **layout) for t in x.split(16)])
        assert calls == {("int_linear", "cpu"): 4}
        assert_close(few, integer.int_linear.reference(x, *weight, **layout), name)
        for rows in 17, 19, 32, 49:
            assert torch.equal(integer.int_linear(x[:rows], *weight, **layout), few[:rows]), name


def check_kernels_and_models(library, monkeypatch):
    assert selftest.disagreement(library, isa.open_library("portable")) is None
    own = isa.chosen()
    monkeypatch.setattr(isa, "chosen", lambda: isa.Choice(library, "a test"))
    ops.check("cpu")
    for family in tiny.CONFIGS:
        theirs, ids = tiny.oracle(family), tiny.ids(2, 20)
        with torch.no_grad():
            tiny.assert_matches(tiny.twin(theirs)(ids).logits, theirs(ids).logits)
            model = boostr.quantize(tiny.twin(theirs), "int4")
            want = tiny.dequantised(model)(ids).logits
            with monkeypatch.context() as patch:
                patch.setattr(isa, "chosen", lambda: own)
                rounded = model(ids).logits
            # A build either keeps x at 16 bits, or rounds it as this processor's own build does.
            got = model(ids).logits
            assert min((got - want).norm(), (got - rounded).norm()) < 1e-2 * want.norm()
    check_integer_products(library, monkeypatch)


@on_x86
def test_neon_under_qemu(tmp_path, monkeypatch):
    compiler = "aarch64-linux-gnu-g++"
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    library = build(tmp_path, "neondot", f"-DCMAKE_CXX_COMPILER={compiler}", *target)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    with emulated([*qemu, "max"], compiler, library, tmp_path) as remote:
        assert remote.supported == ["portable", "neon", "neondot", "i8mm"]
        check_kernels_and_models(remote, monkeypatch)
    with emulated([*qemu, "neoverse-n1"], compiler, library, tmp_path) as remote:
        assert remote.supported == ["portable", "neon", "neondot"]
        check_integer_products(remote, monkeypatch)


@on_x86
@pytest.mark.parametrize(
    ("processor", "tiers"), [("Nehalem", ["portable"]), ("Haswell", ["portable", "avx2"])]
)
def test_an_older_processor_gets_a_tier_that_it_can_run(processor, tiers, tmp_path, monkeypatch):
    library = isa.open_library(tiers[-1])._c._name
    with emulated(["qemu-x86_64", "-cpu", processor], "g++", library, tmp_path) as remote:
        assert remote.supported == tiers
        check_kernels_and_models(remote, monkeypatch)


def test_avx512_and_amx_through_their_emulations(tmp_path, monkeypatch):
    library, runs_avx512 = build(tmp_path, "emulated"), isa.chosen().library.isa == "avx512bf16"
    check_integer_products(Library("emulated", library), monkeypatch)
    # Where the real vectors run, only AMX is left to test. The threads' pool has no bearing on it.
    tests = "test_quantized or self_test" if runs_avx512 else "not (thread_count and False)"
    assert run_op_tests(library, "-k", tests) == 0


def test_the_op_tests_pass_under_the_sanitizers(tmp_path):
    library = build(
        tmp_path, isa.chosen().library.isa, "-DBOOSTR_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++"
    )
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # New memory is filled with NaN, so a result that depends on unwritten scratch shows it.
    options = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216"
    assert run_op_tests(library, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=options) == 0
