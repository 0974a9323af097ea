"""Life beside mpi4py, `init(comm=...)`, and starting again."""

import re
import threading

import numpy as np
import pytest

from hvdcpp import _core as hvd
from mpi.commands import either_abi, fails, library, mpirun, on_hosts, succeeds
from mpi.rank import allgather, allreduce, launched_rank, mapped_mpi_libraries, say, total, uses_shared_memory


def with_mpi4py(kind, ranks, backend="mpi"):
    return mpirun(kind, ranks, HVDCPP_BACKEND=backend, MPI4PY_LIBMPI=library(kind))


def work_beside_mpi4py(imports_first):
    if not imports_first:
        hvd.init()
    from mpi4py.MPI import COMM_WORLD

    hvd.init()
    sums = []
    thread = threading.Thread(target=lambda: sums.extend(COMM_WORLD.allreduce(step) for step in range(50)))
    thread.start()
    for step in range(50):
        assert (allreduce(np.full(10_000, step)) == 2 * step).all()
    thread.join()
    assert sums == list(range(0, 100, 2))
    hvd.shutdown()
    say(COMM_WORLD.allreduce(1), len(mapped_mpi_libraries()))


@pytest.mark.parametrize(
    ("kind", "imports_first"), [("openmpi", True), ("openmpi4", False), ("mpich", True), ("mpich", False)]
)
def test_mpi4py_runs_at_the_same_time(kind, imports_first):
    assert succeeds(with_mpi4py(kind, 2), work_beside_mpi4py, imports_first) == ["2 1"] * 2


def start_on_too_low_a_thread_level():
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    import mpi4py.MPI

    hvd.init()


def test_too_low_a_thread_level_is_refused():
    assert "MPI_THREAD_MULTIPLE" in fails(with_mpi4py("mpich", 2), start_on_too_low_a_thread_level)


def split_into_even_and_odd():
    from mpi4py.MPI import COMM_WORLD

    half = COMM_WORLD.Split(COMM_WORLD.rank % 2, key=-COMM_WORLD.rank)
    hvd.init(comm=half)
    assert (hvd.rank(), hvd.size()) == (half.rank, half.size)
    half.Free()
    say(COMM_WORLD.rank, allgather(np.array([COMM_WORLD.rank])), uses_shared_memory())


@pytest.mark.parametrize(("kind", "backend"), [("openmpi", "mpi"), ("mpich", "mpi"), ("mpich", "auto")])
def test_each_part_of_a_split_communicator_is_a_job(kind, backend):
    lines = succeeds(with_mpi4py(kind, 3, backend), split_into_even_and_odd)
    assert lines == [f"0 [2 0] {backend == 'auto'}", "1 [1] False", f"2 [2 0] {backend == 'auto'}"]


def start_in_pairs_and_then_together():
    own = launched_rank()
    hvd.init(comm=[3, 0] if own in (0, 3) else [1, 2])
    pair = allgather(np.array([own]))
    hvd.shutdown()
    for _ in range(2):
        hvd.init()
        assert (hvd.rank(), total(own)) == (own, 6)
        hvd.shutdown()
    say(own, pair)


@pytest.mark.parametrize(
    "command",
    [
        lambda: mpirun("mpich", 4),
        lambda: mpirun("mpich", 4, HVDCPP_BACKEND="mpi"),
        lambda: [*on_hosts(2), *mpirun("openmpi", 4, "-H", "host1:3,host2:1")],
    ],
    ids=["shm", "mpich", "hosts"],
)
def test_lists_of_ranks_are_jobs_and_init_may_follow_shutdown(command):
    assert succeeds(command(), start_in_pairs_and_then_together) == [
        "0 [3 0]",
        "1 [1 2]",
        "2 [1 2]",
        "3 [3 0]",
    ]


def leave_rank_one_out():
    if launched_rank() != 1:
        hvd.init(comm=[0, 2])
        say(total(launched_rank()))


def test_on_shared_memory_a_rank_outside_the_list_need_not_call_init():
    assert succeeds(mpirun("mpich", 3), leave_rank_one_out) == ["2", "2"]


def pass_bad_values():
    own = launched_rank()
    for comm in ([own, own], [own, 2], [own, -1], [1 - own]):
        with pytest.raises(ValueError, match=re.escape(f"comm is {comm}, but it must list different ranks")):
            hvd.init(comm=comm)
    from mpi4py import MPI

    for comm in (3, "01", [0.0, 1.0], MPI.COMM_NULL, MPI.COMM_WORLD.group):
        with pytest.raises(ValueError, match="init: comm is"):
            hvd.init(comm=comm)
    hvd.init()
    say(total(1))


@pytest.mark.parametrize("backend", ["auto", "mpi"])
def test_a_bad_comm_is_refused_and_init_still_works(backend):
    assert succeeds(with_mpi4py("mpich", 2, backend), pass_bad_values) == ["2", "2"]


def finalise_without_shutdown():
    from mpi4py import MPI

    hvd.init()
    say(total(1))
    MPI.Finalize()


@either_abi
def test_the_application_may_finalise_mpi_while_the_runtime_runs(kind):
    assert succeeds(with_mpi4py(kind, 2), finalise_without_shutdown) == ["2"] * 2
