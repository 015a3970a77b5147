import pytest
import torch

from boostr.ops.cpu import isa


@pytest.fixture(params=["chosen", "portable", "avx2", "avx512"])
def library(request, monkeypatch):
    """Run a test on each build of the kernels that this processor can run."""
    chosen = isa.chosen().library
    assert chosen is not None, "the native library was not built"
    if request.param != "chosen":
        usable = chosen.isa != request.param and chosen.supports(request.param)
        if request.config.getoption("--kernels") or not usable:
            pytest.skip("already tested, or not for this processor")
        chosen = isa.open_library(request.param)
        monkeypatch.setattr(isa, "chosen", lambda: isa.Choice(chosen, "a test"))
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, exposing missed writes
    yield chosen
    torch.use_deterministic_algorithms(False)
