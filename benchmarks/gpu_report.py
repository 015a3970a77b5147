"""gpu.sh's pytest plugin. It prints each result at once, so a run that is cut short loses nothing.

A worker ends itself if a test hangs or leaves the card unusable, and xdist starts another.
"""

import faulthandler
import os
import re
import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
from gpu_cases import device_error, first_line, inputs_in, patience, seconds_left

_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
_STDERR = os.dup(sys.__stderr__.fileno()) if sys.__stderr__ else 2  # before pytest captures it
_LATE = "no time is left"
_PIECES = {  # any other file is in new-kernels
    "graphs": ("test_graphs", "test_replay", "test_tentative"),
    "models": ("test_models", "test_features", "test_torch_compile"),
    "old-kernels": ("test_kernels", "test_limits", "test_guard"),
}
# Of test_kernels, these ops' kernels have changed the most since they last ran on a card.
_NEW = re.compile(
    "delta|atten|int_|integer|expert|project_row|layer_norm|post_gated|clamped|sample_t"
)

_failed: set[str] = set()
_unreached: Counter[str] = Counter()
_must_end = False


def piece_of(item: pytest.Item) -> str:
    if item.path.stem == "test_kernels" and _NEW.search(item.name):
        return "new-kernels"
    return next((name for name, files in _PIECES.items() if item.path.stem in files), "new-kernels")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--piece", choices=["new-kernels", *_PIECES], help="run only these tests")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if piece := config.getoption("--piece"):
        items[:] = [item for item in items if piece_of(item) == piece]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed and not _IS_WORKER:
        print(f"\nFAILED {report.nodeid}: it cannot be imported\n{report.longreprtext}", flush=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    if seconds_left() < 5:
        pytest.skip(_LATE)
    faulthandler.dump_traceback_later(patience(), exit=True, file=_STDERR)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, object, object]:
    """A kernel's fault shows only later, so wait for the card while the right test is blamed."""
    result = yield
    if error := device_error():
        raise RuntimeError(error)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    global _must_end
    report = yield
    if report.failed and call.excinfo is not None:
        report.headline = first_line(call.excinfo.value)
        report.inputs = inputs_in(call.excinfo.tb)
        _must_end = device_error() is not None
    return report


def pytest_runtest_logfinish() -> None:
    faulthandler.cancel_dump_traceback_later()
    if _must_end and _IS_WORKER:  # every later test in this process would fail too
        os._exit(1)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if _IS_WORKER:  # the main process reports for its workers
        return
    if report.skipped and _LATE in str(report.longrepr):
        _unreached[report.nodeid.partition("[")[0]] += 1
    elif report.failed and (hasattr(report, "headline") or report.nodeid not in _failed):
        _failed.add(report.nodeid)
        print(f"\nFAILED {report.nodeid}: {getattr(report, 'headline', 'it crashed or hung')}")
        output = (report.capstdout + report.capstderr)[-3000:]
        print(report.longreprtext, getattr(report, "inputs", ""), output, sep="\n", flush=True)
    elif report.when == "call" or report.skipped:
        print(f" {report.outcome} in {report.duration:.1f} s: {report.nodeid}", flush=True)


def pytest_sessionfinish(session: pytest.Session) -> None:
    for name, count in _unreached.items():
        print(f"\nNOT REACHED {name} ({count})", end="")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
