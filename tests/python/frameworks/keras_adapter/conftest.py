"""Each test runs on every kind of Keras, unless `kinds.only` says otherwise."""

import pytest

from frameworks.keras_adapter import kinds
from support.job import Job


@pytest.fixture(scope="session", params=kinds.SETUPS, ids=str)
def job(request):
    with Job(request.param, "frameworks.keras_adapter.worker") as shared_job:
        yield shared_job


def _kind_of(item):
    setup = item.callspec.params.get("job") if hasattr(item, "callspec") else None
    return setup.name.partition("-")[0] if setup in kinds.SETUPS else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if _kind_of(item) is None or _kind_of(item) in getattr(item.function, "kinds", kinds.ALL)
    ]
    for item in items:
        if _kind_of(item) in kinds.ON_TENSORFLOW and hasattr(item.function, "also_on_oldest"):
            item.add_marker(pytest.mark.oldest)
