from __future__ import annotations

from collections.abc import Iterator

import pytest

from support.devices import KIND
from support.job import Job
from support.setups import DEVICE_SETUPS, SETUPS, Setup

# `make test-emulated` and `make test-gpu` name these folders, and set the device that each needs.
collect_ignore = [folder for kind, folder in [("emulated", "emulated"), ("cuda", "gpu")] if kind != KIND]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Marks the tests on test hosts as `root`. Only those marked `every_backend` get a `job` on MPI."""
    kept = []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if any(isinstance(value, Setup) and value.prefix for value in parameters.values()):
            item.add_marker(pytest.mark.root)
        uses_mpi = "job" in parameters and parameters["job"].mpi_kind is not None
        if not uses_mpi or item.get_closest_marker("every_backend"):
            kept.append(item)
    items[:] = kept


@pytest.fixture(scope="session", params=DEVICE_SETUPS.get(KIND, SETUPS), ids=str)
def job(request: pytest.FixtureRequest) -> Iterator[Job]:
    """The ranks of one set-up. pytest groups the tests by set-up, so each job starts once."""
    with Job(request.param) as shared_job:
        yield shared_job


@pytest.fixture
def environment() -> dict[str, str]:
    """Variables that the ranks of an `on_ranks` test see at `hvd.init()`. Parametrise it to set some."""
    return {}
