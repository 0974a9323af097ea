"""TensorFlow and JAX may probe outside addresses, so these tests run only where there is no way out."""

import os
import socket

import pytest

from support.job import Job
from support.setups import FRAMEWORK_SETUPS

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.exit("Run these tests through tests/hosts/offline, as `make test-frameworks` does.", returncode=4)

# Compiling takes most of a test's time. This spares only LLVM's work, so XLA still reorders operations.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")


@pytest.fixture(scope="session", params=FRAMEWORK_SETUPS, ids=str)
def job(request):
    with Job(request.param) as shared_job:
        yield shared_job
