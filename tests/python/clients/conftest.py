from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import pytest

from support.job import Job
from support.setups import Setup


@pytest.fixture(scope="package")
def job_of() -> Iterator[Callable[[Setup], Job]]:
    """One job for each set-up, since importing the libraries takes far longer than training with them."""
    jobs: dict[str, Job] = {}
    with contextlib.ExitStack() as stack:

        def get(setup: Setup) -> Job:
            if setup.name not in jobs:
                jobs[setup.name] = stack.enter_context(Job(setup, worker="support.client_worker"))
            return jobs[setup.name]

        yield get
