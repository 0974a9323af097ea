"""A rank that is slow, stopped or cut off is named; a job that is only slow or suspended goes on."""

import itertools
import os
import re
import signal
import subprocess
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import env, fails, hvdrun, on_hosts, succeeds
from mpi.rank import allreduce, say, total
from support import script

PLACES = {
    "shm": lambda: script.hvdrun(3),
    "mpi": lambda: hvdrun("mpich", "-np", "3", "--backend", "mpi"),
    "hosts": lambda: [*on_hosts(2), *hvdrun("openmpi", "-H", "host1:1,host2:2")],
}


def limited(place, warning, shutdown):
    limits = env(HOROVOD_STALL_CHECK_TIME_SECONDS=warning, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=shutdown)
    return [*limits, *PLACES[place]()]


def load_a_batch_for_ever():
    time.sleep(1000)


def be_slow():
    hvd.init()
    if hvd.rank() == 2:
        load_a_batch_for_ever()
    total(1)


@pytest.mark.parametrize("place", ["shm", "hosts"])
def test_a_slow_rank_is_warned_of_and_then_shown_with_its_stack(place):
    output = fails(limited(place, warning=0.3, shutdown=1.2), be_slow)
    assert "hvdcpp: warning: stalled: rank " in output
    assert "rank 2: is running, but has not made this call" in output
    assert "in load_a_batch_for_ever" in output.rpartition("HorovodInternalError")[2]
    assert output.splitlines()[-1].startswith("hvdrun: rank 2 on ")


def stop(rank):
    hvd.init()
    array = np.zeros(1 << 20)
    allreduce(array)
    if hvd.rank() == rank:
        # From outside, so that it most likely comes in the middle of a transfer.
        subprocess.Popen(["sh", "-c", f"sleep 0.05; kill -STOP {os.getpid()}"])
    while True:
        allreduce(array)


# Rank 0 makes MPI's order, and on two hosts rank 1 lies between the others.
@pytest.mark.parametrize(("place", "rank"), [("shm", 1), ("mpi", 0), ("hosts", 1)])
def test_a_stopped_rank_is_named(place, rank):
    output = fails(limited(place, warning=0, shutdown=1), stop, rank)
    assert f"rank {rank}: does not answer" in output
    assert output.splitlines()[-1].startswith(f"hvdrun: rank {rank} on ")


def stop_outside_a_busy_set():
    hvd.init()
    pair = hvd.add_process_set([0, 1])
    if hvd.rank() == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    # The announcements fill the ring, which the stopped rank no longer reads.
    for index in itertools.count():
        hvd.allreduce(1, name=f"{index:1000}", process_set=pair)


def test_a_stopped_rank_that_halts_another_set_is_the_only_one_named():
    output = fails(limited("shm", warning=0, shutdown=2), stop_outside_a_busy_set)
    assert set(re.findall(r"(rank.*): does not answer", output)) == {"rank 2"}
    assert output.splitlines()[-1].startswith("hvdrun: rank 2 on ")


def lose_the_network():
    hvd.init()
    total(1)
    if hvd.rank() == 1:
        time.sleep(0.2)
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    total(1)


@pytest.mark.root
def test_a_rank_that_is_cut_off_is_named():
    output = fails(limited("hosts", warning=0, shutdown=1), lose_the_network)
    assert "rank 1: does not answer; it is stopped, or cut off" in output
    assert output.splitlines()[-1].startswith("hvdrun: rank 1 on host2")


def validate_on_rank_zero():
    hvd.init()
    time.sleep(1.5 if hvd.rank() == 0 else 0)
    say("total", total(1))


@pytest.mark.parametrize("place", ["shm", "mpi"])
def test_a_rank_that_takes_its_time_gets_a_warning_and_no_more(place):
    lines = succeeds(limited(place, warning=0.5, shutdown=0), validate_on_rank_zero)
    assert sum("total 3" in line for line in lines) == 3
    assert any("for rank 0." in line for line in lines)


def be_suspended():
    hvd.init()
    pids = [total(os.getpid() if hvd.rank() == rank else 0) for rank in range(hvd.size())]
    if hvd.rank() == 0:
        time.sleep(0.2)
        everyone = " ".join(map(str, pids))
        subprocess.run(["sh", "-c", f"kill -STOP {everyone}; sleep 6; kill -CONT {everyone}"], check=True)
        time.sleep(0.2)
    say("total", total(1))


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_goes_on():
    assert succeeds(limited("shm", warning=5, shutdown=5), be_suspended) == [
        f"[{r}] total 3" for r in range(3)
    ]


def outlast_a_joined_rank():
    hvd.init()
    for _ in range(0 if hvd.rank() == 0 else 65):
        time.sleep(0.1)
        total(1)
    hvd.join()


@pytest.mark.slow
def test_a_rank_may_stay_in_join_for_as_long_as_the_others_train():
    assert succeeds(limited("shm", warning=5, shutdown=5), outlast_a_joined_rank) == []
