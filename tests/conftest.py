import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import boostr
import tiny
from boostr import ops
from boostr.ops import registry
from boostr.ops.cpu import isa
from boostr.ops.cpu.library import Library

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
registry.load("cpu")  # some tests list or replace the kernels before they call any op


def pytest_addoption(parser):
    parser.addoption("--kernels", type=Path, help="run the CPU backend on this library")


def pytest_configure(config):
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    if path := config.getoption("--kernels"):
        choice = isa.Choice(Library(path.stem.removeprefix("libboostr_"), path), "--kernels")
        isa.chosen = lambda: choice


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    """Runs the test once on each backend."""
    with ops.use_backend(request.param):
        yield request.param


@pytest.fixture(params=["llama", "mamba2", "hybrid"])
def model(request):
    return tiny.hybrid() if request.param == "hybrid" else tiny.model(request.param)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def threads():
    """A function that sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def smol():
    return boostr.load(tiny.SMOL)
