from __future__ import annotations

import os
import re
from collections.abc import Iterator

import pytest

from support.devices import KIND
from support.job import Job
from support.setups import DEVICE_SETUPS, SETUPS

# `make test-emulated` and `make test-gpu` name these folders, and set the device that each needs.
collect_ignore = {"cpu": ["emulated", "gpu"], "cuda": ["emulated"]}.get(KIND, [])
# Only tools/test-gpu runs these, which it names. Cheaper tests cover the same on the emulation.
collect_ignore += ["gpu/test_libtorch.py", "gpu/test_race.py"]

# On emulated GPUs, only the tests that send the most beside NCCL run across hosts too.
_EMULATED_ACROSS_HOSTS = (
    r"test_(alltoall|join|messages|beyond_gloo)\.py|test_adasum\.py::test_(the_example|factors)"
    r"|test_each_collective_is_right_beside_nccl"
)


def _is_needless(item: pytest.Item) -> bool:
    """Whether this combination of a test and a set-up would add nothing."""
    setup = item.callspec.params.get("job")
    if not setup or any(mark.args[0] == "job" for mark in item.iter_markers("parametrize")):
        return False
    # Tiny buckets take every path that one large bucket takes, so the large one is tried on one set-up.
    if "default-buckets" in item.name and KIND not in DEVICE_SETUPS and setup != SETUPS[0]:
        return True
    if os.environ.get("HVDCPP_TEST_EVERY_BACKEND") == "1":
        return False
    if setup.mpi_kind and KIND == "emulated" and not re.search(_EMULATED_ACROSS_HOSTS, item.nodeid):
        return True
    return bool(setup.mpi_kind) and not item.get_closest_marker("every_backend")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not (hasattr(item, "callspec") and _is_needless(item))]
    for item in items:
        # A set-up or a place with that name runs on test hosts.
        if re.search(r"(\[|\w-)hosts[-\]]", item.name):
            item.add_marker(pytest.mark.root)
        # The first tier tries MPI and three ranks through hvdcpp.numpy, which costs far less than torch.
        if re.search(r"^tests/python/torch_adapter/.*[\[-](openmpi-|mpich-|shm-3)", item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", params=DEVICE_SETUPS.get(KIND, SETUPS), ids=str)
def job(request: pytest.FixtureRequest) -> Iterator[Job]:
    """The ranks of one set-up. pytest groups the tests by set-up, so each job starts once."""
    with Job(request.param) as shared_job:
        yield shared_job


@pytest.fixture
def environment() -> dict[str, str]:
    """Variables that the ranks of an `on_ranks` test see at `hvd.init()`. Parametrise it to set some."""
    return {}
