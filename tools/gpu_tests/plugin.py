"""A pytest plug-in that writes each result to a file at once, as a line of JSON."""

from __future__ import annotations

import json
import os

import pytest


def _tell(event: str, **fields: object) -> None:
    with open(os.environ["HVDCPP_TEST_EVENTS"], "a") as events:
        print(json.dumps({"event": event, **fields}), file=events)


def _tell_failure(report: pytest.TestReport | pytest.CollectReport) -> None:
    details = "\n".join(filter(None, [report.longreprtext, report.capstdout, report.capstderr]))
    _tell("failed", test=report.nodeid, details=details)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Brings together the tests that can share a runtime, since each new one makes a communicator."""
    groups: dict[tuple[str, str], list[pytest.Item]] = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        groups.setdefault((str(parameters.get("job")), str(parameters.get("environment", {}))), []).append(
            item
        )
    items[:] = [item for group in groups.values() for item in group]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _tell_failure(report)


def pytest_collection_finish(session: pytest.Session) -> None:
    _tell("collected", tests=[item.nodeid for item in session.items])


def pytest_runtest_logstart(nodeid: str) -> None:
    _tell("started", test=nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call":
        # A test passes on its measurements with `record_property`.
        for kind, text in report.user_properties:
            _tell(kind, text=text)
    if report.failed:
        _tell_failure(report)
    elif report.skipped or report.when == "call":
        _tell(report.outcome, test=report.nodeid, seconds=report.duration, output=report.capstdout)
