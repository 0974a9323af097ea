"""The core's behaviour does not depend on the adapter, so these tests use NumPy, which starts quickly."""

import pytest

from support.job import Job
from support.setups import mpi_alone, shared_memory, two_hosts, without_torch

SETUPS = [shared_memory(4), mpi_alone("openmpi", 3), two_hosts("mpich", 2, 2)]


@pytest.fixture(scope="package", params=SETUPS, ids=str)
def job(request):
    """Three ranks or more."""
    with Job(without_torch(request.param)) as shared_job:
        yield shared_job
