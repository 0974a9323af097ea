"""`mpirun python script.py`, with no hvdrun."""

import os
import socket

import pytest

from hvdcpp import _core as hvd
from mpi.commands import every_mpi, library, mpirun, on_hosts, succeeds
from mpi.rank import mapped_mpi_libraries, say, total, uses_shared_memory
from support import mpi

# Open MPI 4 and 5 share a soname, so each is the other's hardest rival.
RIVALS = {"openmpi": "openmpi4", "openmpi4": "openmpi", "mpich": "openmpi", "intel": "mpich"}


def tell_the_means():
    hvd.init()
    say(hvd.rank(), total(hvd.rank() + 1), uses_shared_memory(), *mapped_mpi_libraries())


@every_mpi
def test_one_host_uses_shared_memory_and_loads_no_mpi(kind):
    assert succeeds(mpirun(kind, 2), tell_the_means) == ["0 3 True", "1 3 True"]


@every_mpi
def test_the_mpi_backend_loads_the_launchers_own_library(kind):
    rival = mpi.prefix(RIVALS[kind])
    command = mpirun(
        kind,
        2,
        HVDCPP_BACKEND="mpi",
        PATH=f"{rival / 'bin'}{os.pathsep}{os.environ['PATH']}",
        LD_LIBRARY_PATH=rival / "lib",
    )
    assert succeeds(command, tell_the_means) == [f"{rank} 3 False {library(kind)}" for rank in range(2)]


def tell_the_place():
    hvd.init()
    assert uses_shared_memory()
    assert (total(hvd.rank()), hvd.local_size(), hvd.cross_size()) == (6, 2, 2)
    say(hvd.rank(), socket.gethostname(), hvd.local_rank(), hvd.cross_rank())


IN_BLOCKS = ["0 host1 0 0", "1 host1 1 0", "2 host2 0 1", "3 host2 1 1"]
ROUND_ROBIN = ["0 host1 0 0", "1 host2 0 1", "2 host1 1 0", "3 host2 1 1"]


@pytest.mark.parametrize(
    ("kind", "flags", "places"),
    [
        ("openmpi", "-H host1:2,host2:2", IN_BLOCKS),
        ("openmpi4", "-H host1:2,host2:2 --map-by node", ROUND_ROBIN),
        ("mpich", "-hosts host1,host2", ROUND_ROBIN),
        ("intel", "-hosts host1,host2 -ppn 2", IN_BLOCKS),
    ],
    ids=["openmpi-blocks", "openmpi4-dealt", "mpich-dealt", "intel-blocks"],
)
@pytest.mark.root
def test_two_hosts(kind, flags, places):
    assert succeeds([*on_hosts(2), *mpirun(kind, 4, *flags.split())], tell_the_place) == places
