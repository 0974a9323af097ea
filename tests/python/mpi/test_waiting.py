"""MPI wakes nobody, so ranks poll it. That must cost little."""

import time

import pytest

from hvdcpp import _core as hvd
from mpi.commands import hvdrun, succeeds, two_hosts
from mpi.rank import say, total

PAUSE = 1.5


def share_of_a_core(action):
    wall, used = time.monotonic(), time.process_time()
    action()
    return (time.process_time() - used) / (time.monotonic() - wall)


def wait_for_the_last_rank():
    hvd.init()
    total(1)
    if hvd.rank() == hvd.size() - 1:
        say("idle", share_of_a_core(lambda: time.sleep(PAUSE)))
        total(1)
    else:
        say("waiting", share_of_a_core(lambda: total(1)))


@pytest.mark.parametrize(
    "command",
    [lambda: hvdrun("mpich", "-np", "2", "--mpi"), lambda: two_hosts("openmpi")],
    ids=["mpich", "hosts"],
)
def test_waiting_and_idle_ranks_leave_their_cores_alone(command):
    limits = {"waiting": 0.15, "idle": 0.02}
    shares = [line.split()[1:] for line in succeeds(command(), wait_for_the_last_rank)]
    assert {state for state, _ in shares} == set(limits)
    assert all(float(share) < limits[state] for state, share in shares), shares
