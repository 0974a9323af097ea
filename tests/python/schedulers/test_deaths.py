"""With no launcher to end the job, the ranks themselves must name one that dies."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import fails, scheduled
from mpi.rank import allreduce, say, total
from support import faults

pytestmark = pytest.mark.root


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def survivors(places, main, *args):
    """What the ranks have said. All but one of them must exit with 0."""
    lines = fails([*scheduled(places), sys.executable], main, *args).splitlines()
    assert sum(line.startswith("scheduler: ") for line in lines) == 1
    return sorted(line for line in lines if line.startswith("survivor"))


def expect_the_death_of(victim):
    with pytest.raises(hvd.HorovodInternalError, match=f"rank {victim} has (died|failed)"):  # noqa: PT012
        for _ in itertools.count():
            allreduce(np.zeros(2_000_000, np.float32))
    rank = hvd.rank()
    hvd.shutdown()
    with pytest.raises(hvd.HorovodInternalError):
        hvd.init()
    say("survivor", rank)


@pytest.mark.parametrize("victim", [0, 1, 3], ids=["the server", "beside others", "alone on its host"])
@pytest.mark.parametrize("moment", ["between calls", "in a transfer"])
def test_a_killed_rank_is_named(victim, moment):
    def main():
        hvd.init()
        total(1)
        if hvd.rank() == victim and moment == "between calls":
            if os.fork() == 0:  # A data loader's worker, which outlives the rank.
                os.closerange(0, 3)
                time.sleep(1000)
            die()
        if hvd.rank() == victim:
            threading.Timer(0.2, die).start()
        expect_the_death_of(victim)

    assert survivors("host1,host1,host2,host3", main) == [f"survivor {n}" for n in range(4) if n != victim]


def test_shutdown_from_another_thread_is_safe_after_a_death():
    def main():
        hvd.init()
        total(1)
        if hvd.rank() == 1:
            die()
        ender = threading.Timer(0.3, hvd.shutdown)
        ender.start()
        with pytest.raises((hvd.HorovodInternalError, ValueError)):
            total(1)
        ender.join()
        say("survivor 0")

    assert survivors("host1,host2", main) == ["survivor 0"]


def test_a_rank_that_has_finished_does_not_wait_for_one_that_dies_later(tmp_path):
    def main():
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        if rank == 0:
            say("survivor 0")
            (tmp_path / "finished").touch()
            return
        while not (tmp_path / "finished").exists():
            time.sleep(0.05)
        die()

    assert survivors("host1,host2", main) == ["survivor 0"]


def test_a_host_that_loses_its_power_is_named():
    def main():
        hvd.init()
        total(1)
        if hvd.rank() == 0:
            subprocess.run(["power-off", "host2"], check=True)
        expect_the_death_of(1)

    assert survivors("host1,host2", main) == ["survivor 0"]


def test_a_rank_that_waits_inside_mpi_names_the_dead_one_and_exits():
    def main():
        if os.environ["RANK"] == "0":
            hvd.init(comm=[0, 1])  # MPI_Comm_create_group blocks until rank 1 calls it too.
        hvd.init(comm=[1])
        die()

    output = fails([*scheduled("host1,host2"), sys.executable], main)
    assert "rank 1 has died" in output
    assert "scheduler: rank 0 ended with 1" in output


def test_a_crash_outside_mpi_still_ends_its_process():
    def main():
        hvd.init()
        total(1)
        if hvd.rank() == 1:
            faults.commit("crashes")
        expect_the_death_of(1)

    assert survivors("host1,host2", main) == ["survivor 0"]
