"""These tests must pass in an environment that has no torch."""

import pytest

from support.job import Job
from support.setups import mpi_alone, shared_memory, without_torch


@pytest.fixture(scope="package", params=[shared_memory(3), mpi_alone("mpich", 2)], ids=str)
def job(request):
    with Job(without_torch(request.param)) as shared_job:
        yield shared_job
