"""Process sets made of mpi4py's communicators, and mpi4py's ops."""

import pytest

from hvdcpp import _core as hvd
from hvdcpp._core import capabilities as _capabilities
from hvdcpp.common.process_sets import ProcessSet
from mpi.commands import library, mpirun, succeeds
from mpi.rank import say


def split_the_job():
    from mpi4py.MPI import COMM_NULL, COMM_WORLD, UNDEFINED

    halves = ProcessSet(COMM_WORLD.Split(COMM_WORLD.rank % 2))
    assert (halves.size(), halves.process_set_id) == (None, None)
    hvd.init(COMM_WORLD, process_sets=[halves])
    hvd.barrier(halves)
    assert _capabilities.mpi_threads_supported()
    assert hvd.global_process_set.mpi_comm is COMM_WORLD
    seen = halves.process_set_id, halves.ranks, halves.rank()

    upper = hvd.add_process_set(COMM_WORLD.Split(0 if hvd.rank() > 0 else UNDEFINED))
    assert (upper.ranks, upper.included()) == ([1, 2], hvd.rank() > 0)
    with pytest.raises(ValueError, match="one rank or more"):
        hvd.add_process_set(COMM_NULL)
    assert hvd.remove_process_set(halves)
    hvd.add_process_set([0, 2])
    hvd.add_process_set([1])
    say(*seen)


def reduce_with_ops_of_mpi4py():
    from mpi4py import MPI

    import hvdcpp.numpy as hvd

    hvd.init(MPI.COMM_WORLD)
    ops = (MPI.SUM, MPI.MIN, MPI.MAX, MPI.PROD, MPI.BAND, MPI.BOR, MPI.BXOR)
    results = [int(hvd.allreduce(5 + hvd.rank(), op=op)) for op in ops]
    with pytest.raises(ValueError, match="op is"):
        hvd.allreduce(1, op=MPI.LXOR)
    with pytest.raises(ValueError, match="True or False"):
        hvd.allreduce(1, MPI.SUM)
    say(*results)


@pytest.mark.slow
def test_an_op_of_mpi4py_gives_the_reduction_that_it_names():
    command = mpirun("mpich", 2, MPI4PY_LIBMPI=library("mpich"))
    assert succeeds(command, reduce_with_ops_of_mpi4py) == ["11 5 6 30 4 7 3"] * 2


def test_each_part_of_a_split_communicator_becomes_a_set():
    command = mpirun("mpich", 3, MPI4PY_LIBMPI=library("mpich"))
    assert succeeds(command, split_the_job) == ["1 [0, 2] 0", "1 [0, 2] 1", "2 [1] 0"]
