"""A rank that leaves, raises or is killed never leaves the others hanging."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from hvdcpp import _core as hvd
from mpi.commands import either_abi, env, fails, hvdrun, library, mpirun, succeeds, two_hosts
from mpi.rank import allreduce, launched_rank, say, total

COMMANDS = {
    "openmpi": lambda: mpirun("openmpi", 3, HVDCPP_BACKEND="mpi"),
    "mpich": lambda: mpirun("mpich", 3, HVDCPP_BACKEND="mpi"),
    "hosts": lambda: two_hosts("openmpi"),
}
everywhere = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


def outlive_rank_two():
    hvd.init()
    total(1)
    if hvd.rank() != 2:
        try:
            total(1)
        except hvd.HorovodInternalError as error:
            say(error)


@everywhere
def test_the_others_learn_which_rank_has_left(command):
    lines = succeeds(command(), outlive_rank_two)
    assert len(lines) >= 2
    assert all("rank 2" in line for line in lines)


def lose_rank_two(how):
    hvd.init()
    array = np.zeros(1 << 20)
    allreduce(array)
    if hvd.rank() == 2:
        if how == "raises":
            raise RuntimeError("a bad shard")
        # SIGALRM ends the process with no clean-up, most likely in the middle of a transfer.
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    while True:
        allreduce(array)


@everywhere
def test_a_rank_that_raises_ends_the_job(command):
    assert "RuntimeError: a bad shard" in fails(command(), lose_rank_two, "raises")


@pytest.mark.parametrize(
    ("where", "report"),
    [
        ("openmpi", "rank 2 "),
        ("mpich", "BAD TERMINATION"),
        ("hosts", "rank 2 on host2 was killed by SIGALRM"),
    ],
    ids=COMMANDS,
)
def test_a_rank_that_is_killed_ends_the_job(where, report):
    assert report in fails(COMMANDS[where](), lose_rank_two, "killed")


def raise_beside_mpi4py():
    import mpi4py.MPI  # noqa: F401

    lose_rank_two("raises")


@either_abi
def test_a_rank_that_raises_ends_the_job_although_mpi4py_finalises(kind):
    command = mpirun(kind, 3, HVDCPP_BACKEND="mpi", MPI4PY_LIBMPI=library(kind))
    assert "RuntimeError: a bad shard" in fails(command, raise_beside_mpi4py)


def train_on_without_the_leaders():
    hvd.init()
    trainers = hvd.add_process_set([1, hvd.size() - 1])
    if trainers.included():
        time.sleep(0.3)
        say(sum(total(1, process_set=trainers) for _ in range(20)))


@everywhere
def test_a_process_set_trains_on_after_the_other_ranks_exit(command):
    assert [line.split()[-1] for line in succeeds(command(), train_on_without_the_leaders)] == ["40", "40"]


def skip_init_on_rank_one(imports_mpi4py):
    if imports_mpi4py:
        import mpi4py.MPI  # noqa: F401
    if launched_rank() == 1:
        time.sleep(60)
    hvd.init()


@pytest.mark.parametrize("imports_mpi4py", [False, True], ids=["in-mpi-init", "after-mpi-init"])
def test_a_rank_that_never_calls_init_times_the_others_out(imports_mpi4py):
    command = hvdrun("mpich", "-np", "2", "--mpi", MPI4PY_LIBMPI=library("mpich"))
    output = fails(
        [*command[:-1], *env(HOROVOD_START_TIMEOUT=0.5), command[-1]], skip_init_on_rank_one, imports_mpi4py
    )
    assert "did not reach init() within 0.5 s" in output


def die_with_files_mapped():
    hvd.init()
    hvd.barrier()
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/shm/" in line:
            say("mapped", line.split()[5])
    hvd.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_none_of_mpichs_files():
    output = fails(COMMANDS["mpich"](), die_with_files_mapped)
    mapped = [Path(line.split()[1]) for line in output.splitlines() if line.startswith("mapped ")]
    assert mapped
    assert not any(path.exists() for path in mapped)


def leave_together_while_the_root_sleeps():
    hvd.init()
    hvd.barrier()
    if hvd.rank() == 0:
        time.sleep(0.3)
    hvd.shutdown()
    say("left")


@pytest.mark.root
def test_messages_from_this_host_and_another_may_arrive_together():
    assert len(succeeds(two_hosts("mpich"), leave_together_while_the_root_sleeps)) == 4
