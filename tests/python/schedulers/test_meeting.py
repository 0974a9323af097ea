"""Ranks that get only RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT find each other."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import fails, library, scheduled, succeeds
from mpi.rank import allreduce, launched_rank, mapped_mpi_libraries, say, total


def ranks_at(places, **variables):
    return [*scheduled(places, **variables), sys.executable]


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def tell_the_place():
    for _ in range(2):
        hvd.shutdown()
        hvd.init()
        assert (hvd.rank(), hvd.size()) == (launched_rank(), int(os.environ["WORLD_SIZE"]))
        assert (allreduce(np.full(300_000, hvd.rank())) == sum(range(hvd.size()))).all()
    assert "PMI_" not in subprocess.check_output("env", text=True)
    assert hvd.mpi_enabled() == bool(mapped_mpi_libraries())
    say(hvd.rank(), f"{hvd.local_rank()}/{hvd.local_size()}", hvd.cross_rank(), hvd.mpi_enabled())


def test_one_host_needs_no_mpi():
    command = ranks_at("here,here", HVDCPP_MPI_LIBRARY="/nonexistent")
    assert succeeds(command, tell_the_place) == ["0 0/2 0 False", "1 1/2 0 False"]


def test_mpi_can_be_asked_for_on_one_host():
    command = ranks_at("here,here", HVDCPP_BACKEND="mpi")
    assert succeeds(command, tell_the_place) == ["0 0/2 0 True", "1 1/2 0 True"]


@pytest.mark.root
def test_ranks_may_lie_on_the_hosts_in_any_order():
    lines = succeeds(ranks_at("host2,host1,host1,host2,host1", HVDCPP_JOB_SECRET="a b=c"), tell_the_place)
    assert lines == ["0 0/2 0 True", "1 0/3 1 True", "2 1/3 1 True", "3 1/2 0 True", "4 2/3 0 True"]


@pytest.mark.root
def test_containers_with_one_host_name_count_as_hosts():
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    lines = succeeds([*command, *ranks_at("container,container,here,here")], tell_the_place)
    assert lines == ["0 0/1 0 True", "1 0/1 1 True", "2 0/2 2 True", "3 1/2 0 True"]


@pytest.mark.root
def test_mpi_avoids_an_interface_that_leads_nowhere():
    def main():
        if launched_rank() != 1:
            for words in [
                "link add docker0 type veth peer name end",
                "address add 172.17.0.1/16 dev docker0",
            ]:
                subprocess.run(["ip", *words.split()], check=True)
            for interface in ["docker0", "end"]:
                subprocess.run(["ip", "link", "set", interface, "up"], check=True)
        hvd.init()
        say(total(1))

    assert succeeds(ranks_at("host1,host1,host2"), main) == ["3"] * 3


@pytest.mark.root
def test_comm_shrinks_the_job_and_mpi4py_joins_it():
    def main():
        hvd.init(comm=[0, 3] if launched_rank() in (0, 3) else [2, 1])
        from mpi4py import MPI

        say(launched_rank(), hvd.rank(), total(launched_rank() ** 2), MPI.COMM_WORLD.allreduce(1))

    lines = succeeds(ranks_at("host1,host1,host2,host2"), main)
    assert lines == ["0 0 9 4", "1 1 5 4", "2 0 5 4", "3 1 9 4"]


def test_a_child_of_a_rank_is_a_job_of_its_own():
    def main():
        hvd.init()
        program = "import hvdcpp.numpy as hvd; hvd.init(); print(hvd.size())"
        child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
        say(child.stdout.strip(), total(1))

    assert succeeds(ranks_at("here,here"), main) == ["1 2", "1 2"]


def test_the_ranks_of_a_launcher_that_srun_has_started_are_not_taken_for_its_tasks():
    def main():
        os.environ.update(SLURM_STEP_NUM_TASKS="1", SLURM_STEP_ID="0", SLURM_PROCID="0")
        hvd.init()
        say(total(1))

    assert succeeds(ranks_at("here,here"), main) == ["2", "2"]


def test_absent_ranks_are_named():
    output = fails(ranks_at("here,nowhere,nowhere", HOROVOD_START_TIMEOUT=0.5), hvd.init)
    assert "ranks 1-2 did not reach init() within 0.5 s" in output


def test_an_absent_rank_0_is_named_with_its_address():
    output = fails(ranks_at("nowhere,here", HOROVOD_START_TIMEOUT=0.5), hvd.init)
    assert "rank 0 did not reach init() within 0.5 s, or rank 1 cannot reach it at 127.0.0.1, port" in output


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("HVDCPP_JOB_SECRET", "wrong", "their secrets differ"), ("WORLD_SIZE", "3", "has 2 ranks and not 3")],
)
def test_a_rank_of_another_job_is_refused_and_the_job_goes_on(variable, value, cause):
    def main():
        if launched_rank() == 1:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv(variable, value)
                with pytest.raises(hvd.HorovodInternalError, match=f"refused rank 1, because .*{cause}"):
                    hvd.init()
        hvd.init()
        say(total(1))

    assert succeeds(ranks_at("here,here", HVDCPP_JOB_SECRET="right"), main) == ["2", "2"]


def test_an_mpi_that_speaks_no_pmi_gets_the_way_out():
    output = fails(
        ranks_at("here,here", HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=library("openmpi")), hvd.init
    )
    assert "only an MPI of MPICH's family can start, but the library is Open MPI" in output
    assert "pip install mpich" in output


def test_a_rank_that_cannot_load_mpi_is_named():
    def main():
        if launched_rank() == 1:
            os.environ["HVDCPP_MPI_LIBRARY"] = "/nonexistent"
        with pytest.raises(
            hvd.HorovodInternalError, match=["rank 1 has died", "cannot load"][launched_rank()]
        ):
            hvd.init()

    assert succeeds(ranks_at("here,here", HVDCPP_BACKEND="mpi"), main) == []


def test_mpi4py_must_come_after_init():
    def main():
        os.environ["MPI4PY_LIBMPI"] = os.environ["HVDCPP_MPI_LIBRARY"]
        from mpi4py import MPI  # noqa: F401

        hvd.init()

    assert "Call init() before importing mpi4py.MPI" in fails(
        ranks_at("here,here", HVDCPP_BACKEND="mpi"), main
    )


@pytest.mark.parametrize("parent", [0, 1])
def test_a_child_that_comes_before_its_parent_does_not_take_the_rank(parent):
    def main():
        if launched_rank() == parent:
            program = "import hvdcpp.numpy as hvd; hvd.init(); print(hvd.size())"
            assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"1\n"
        hvd.init()
        say(total(1))

    assert succeeds(ranks_at("here,here"), main) == ["2", "2"]


def test_a_second_job_may_have_the_variables_of_one_that_runs(tmp_path):
    def main():
        job, rank = divmod(launched_rank(), 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        if job == 1:
            wait_for(tmp_path / "0")
        hvd.init()
        say(total(1))
        (tmp_path / str(job)).touch()
        wait_for(tmp_path / "1")

    assert succeeds(ranks_at("here,here,here,here"), main) == ["2"] * 4


@pytest.mark.parametrize(("rank", "size"), [("-1", "1"), ("0", "-1"), ("0", "1")])
def test_variables_that_mean_not_distributed_give_a_job_of_one(rank, size):
    def main():
        os.environ.update(RANK=rank, WORLD_SIZE=size)
        hvd.init()
        say(hvd.size())

    assert succeeds(ranks_at("here,here"), main) == ["1", "1"]


def test_ranks_that_ask_for_different_backends_are_told_so():
    def main():
        os.environ["HVDCPP_BACKEND"] = ["auto", "mpi"][launched_rank()]
        with pytest.raises(hvd.HorovodInternalError, match="HVDCPP_BACKEND"):
            hvd.init()

    assert succeeds(ranks_at("here,here"), main) == []


def test_a_rank_that_waits_long_at_its_exit_says_so(tmp_path):
    def main():
        os.dup2(os.open(tmp_path / f"log{launched_rank()}", os.O_CREAT | os.O_WRONLY), 2)
        hvd.init()
        while (
            hvd.rank() == 0 and "rank 1 has finished, and has waited" not in (tmp_path / "log1").read_text()
        ):
            time.sleep(0.05)

    succeeds(ranks_at("here,here", HVDCPP_BACKEND="mpi", HOROVOD_STALL_CHECK_TIME_SECONDS=0.2), main)
