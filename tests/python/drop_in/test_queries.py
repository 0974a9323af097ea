"""The `*_built` and `*_enabled` queries."""

import os
import socket
from pathlib import Path

import pytest
import torch

import hvdcpp.torch as hvd
from support import mpi
from support.job import on_ranks


def test_mpi_is_enabled_where_the_job_uses_it(job):
    def ask():
        if not hvd.mpi_enabled():
            with pytest.raises(ValueError, match="MPI is not enabled"):
                hvd.mpi_threads_supported()
            return False
        return hvd.mpi_threads_supported()

    assert job.run(ask) == [job.setup.mpi_kind is not None] * job.setup.ranks


@on_ranks
def test_a_job_is_homogeneous_if_its_hosts_have_equally_many_ranks():
    hosts = hvd.allgather_object(socket.gethostname())
    assert hvd.is_homogeneous() is (len({hosts.count(host) for host in hosts}) == 1)


@pytest.mark.parametrize("has_mpi", [True, False])
def test_mpi_is_built_if_it_loads_and_asking_loads_nothing(workspace, has_mpi):
    body = "from hvdcpp._core import *; print(mpi_built(), 'libmpi' in open('/proc/self/maps').read())"
    environment = {**mpi.environment("mpich"), "HVDCPP_MPI_LIBRARY": "" if has_mpi else "/absent/libmpi.so"}
    assert workspace.python("-c", body, env=environment).stdout == f"{has_mpi} False\n"


def test_nccl_is_the_one_that_torch_has_loaded():
    has_nccl = "/libnccl.so" in Path("/proc/self/maps").read_text()
    major, minor, patch = torch.cuda.nccl.version()[:3] if has_nccl else (0, 0, 0)
    assert type(hvd.nccl_built()) is int
    assert hvd.nccl_built() == major * 10000 + minor * 100 + patch


def test_the_rest_is_what_this_machine_has():
    assert hvd.cuda_built() is os.path.exists("/dev/nvidiactl")
    assert {hvd.gloo_built(), hvd.gloo_enabled(), hvd.ddl_built(), hvd.rocm_built()} == {False}
