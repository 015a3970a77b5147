"""The choice of library, and its own checks of what it is sent."""

import contextlib
import os
import struct
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops.cpu import isa, selftest
from boostr.ops.cpu.launch import launch


def choose():
    return isa.chosen.__wrapped__()


@pytest.fixture
def _own_choice(request):
    if request.config.getoption("--kernels"):
        pytest.skip("the library is fixed")


@pytest.mark.usefixtures("_own_choice")
class TestChoice:
    def test_the_environment_caps_the_instruction_set(self, monkeypatch):
        monkeypatch.setenv("BOOSTR_CPU_ISA", "portable")
        assert choose().library.isa == "portable"
        monkeypatch.setenv("BOOSTR_CPU_ISA", "avx2")
        library = choose().library
        assert library.isa == ("avx2" if library.supports("avx2") else "portable")
        monkeypatch.setenv("BOOSTR_CPU_ISA", "sse9")
        with pytest.raises(ValueError, match="BOOSTR_CPU_ISA 'sse9'"):
            choose()

    def test_a_library_that_disagrees_is_dropped_with_a_warning(self, monkeypatch):
        monkeypatch.delenv("BOOSTR_CPU_ISA", raising=False)
        if choose().library.isa == "portable":
            pytest.skip("there is nothing to step down from")
        real = isa.open_library

        def faulty(name):
            library = real(name)
            if name != "portable":
                library._numbers["swiglu"] = library._numbers["mul"]
            return library

        monkeypatch.setattr(isa, "open_library", faulty)
        with pytest.warns(UserWarning, match="swiglu disagrees"):
            assert choose().library.isa == "portable"

    def test_without_a_library_the_references_run(self, monkeypatch):
        monkeypatch.setattr(isa, "_folders", list)
        with pytest.warns(UserWarning, match=r"without a C\+\+ compiler"):
            choice = choose()
        monkeypatch.setattr(isa, "chosen", lambda: choice)
        with ops.trace() as calls:
            assert ops.linear(torch.ones(1, 3), torch.ones(1, 3)).item() == 3
        assert calls == {("linear", "reference"): 1}


def test_the_self_test_passes_and_leaves_the_random_state():
    state = torch.get_rng_state()
    assert selftest.disagreement(isa.chosen().library, isa.open_library("portable")) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kernel", "tensors", "scalars", "fault"),
    [
        ("linear_few", [(2, 3), (2, 4), (3, 5), None], (), "weight: wrong shape"),
        ("linear_few", [(2, 3), None, (3, 4), None], (), "x: missing"),
        ("linear_many", [(2, 3), (2, 4)], (), "tensor count"),
        ("rms_norm", [(2, 6), (2, 6), (6,), None], (1e-6, 4, 0), "groups"),
        ("rms_norm", [(2, 6), (2, 6), (6,), None], (1e-6, torch.nan, 0), "groups"),
        ("product", [(2, 3), (2, 4), (3, 4), None, (2, 1), None, None], (1, 0), "part of an"),
        ("cross_entropy", [(1,), (1, 4), torch.tensor([4])], (1,), "outside the logits"),
        ("embedding", [(1, 4), (3, 4), torch.tensor([[3]])], (), "outside the table"),
        ("write_cache", [(1, 1, 2, 4), (1, 1, 1, 4), torch.tensor([[2]])], (), "outside the cache"),
        (
            "rope",
            [(1, 1, 1, 4)] * 2 + [(2, 2)] * 2 + [torch.tensor([[2]])],
            (0, 1),
            "outside the caches",
        ),
        (
            "attention_decode",
            [(1, 1, 1, 4)] * 4 + [torch.tensor([[[0, 2]]])],
            (1,),
            "outside the keys",
        ),
        (
            "attention_tiled",
            [(1, 1, 1, 4)] * 4 + [torch.tensor([[[-1, 1]]])],
            (1,),
            "outside the keys",
        ),
    ],
)
def test_native_code_refuses_a_bad_call(kernel, tensors, scalars, fault):
    with pytest.raises(ValueError, match=fault):
        launch(kernel, [torch.ones(t) if isinstance(t, tuple) else t for t in tensors], scalars)


@given(st.lists(st.integers(-1, 8), max_size=30))
def test_an_encoded_call_without_tensor_addresses_is_refused(words):
    with pytest.raises(ValueError):
        isa.chosen().library.run(struct.pack(f"{len(words) + 1}q", 0, *words))


def test_tensors_that_the_kernels_cannot_read_use_the_reference():
    weight = torch.randn(3, 4)
    misaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(1, 4)
    for x in (
        torch.ones(0, 4),
        torch.ones(1, 1, 1, 1, 1, 4),
        torch.ones(2, 4)._neg_view(),
        misaligned,
    ):
        with ops.trace() as calls:
            assert torch.equal(ops.linear(x, weight), torch.nn.functional.linear(x, weight))
        assert calls == {("linear", "reference"): 1}


FORK = """
import os, sys, torch, boostr
model = boostr.from_config(dict(model_type="llama", vocab_size=500, hidden_size=128,
    intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)).requires_grad_(False)
ids = torch.arange(50)[None]
torch.set_num_threads(4)
want = model(ids).logits
if os.fork() == 0:
    torch.set_num_threads(1)
    os._exit(not torch.allclose(model(ids).logits, want, atol=1e-5))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.usefixtures("_own_choice")
def test_a_forked_child_can_run_kernels():
    with subprocess.Popen([sys.executable, "-c", FORK], start_new_session=True) as process:
        try:
            assert process.wait(60) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
