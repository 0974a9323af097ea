"""These tests must pass in an environment that has no torch."""

import dataclasses

import pytest

from support.job import Job
from support.setups import mpi_alone, shared_memory


@pytest.fixture(scope="package", params=[shared_memory(3), mpi_alone("mpich", 2)], ids=str)
def job(request):
    """Ranks that import hvdcpp.numpy, and not torch."""
    setup = dataclasses.replace(request.param, prefix=["env", "HVDCPP_TEST_ADAPTER=numpy"])
    with Job(setup) as shared_job:
        yield shared_job
