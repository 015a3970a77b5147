"""A pytest plugin that prints each result at once, so a run that is cut short loses nothing."""

import os

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # the main process reports for its workers
        return
    if report.when == "call" or not report.passed:
        print(f" {report.outcome} in {report.duration:.1f} s: {report.nodeid}", flush=True)
    if report.failed:
        print(report.longreprtext, flush=True)
