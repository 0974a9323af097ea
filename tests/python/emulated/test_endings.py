"""How a job with emulated GPUs ends: in spite of a slow NCCL, and because of a collective that hangs."""

import os
import sys
import time

import pytest

import hvdcpp.numpy as hvd
from emulated.bare_gpu import Gpu, collectives
from mpi.commands import fails, hvdrun, on_hosts, scheduled, succeeds
from mpi.rank import say
from support import script

pytestmark = pytest.mark.timeout(300)

# More than a rank without a GPU waits for the others at its shutdown.
SLOW_SECONDS = 1.3
# Long enough for a busy machine to start a job.
STALL_LIMIT = ["--stall-check-warning-time-seconds", "2", "--stall-check-shutdown-time-seconds", "5"]

STARTS = {
    "shm": lambda: script.hvdrun(3),
    "hosts-openmpi": lambda: [*on_hosts(2), *hvdrun("openmpi", "-H", "host1:2,host2:1")],
    "hosts-as-torchrun": lambda: [*scheduled("host1,host2,host2"), sys.executable],
}


def on_two_ranks(*flags):
    return [*script.hvdrun(2)[:-1], *flags, sys.executable]


@pytest.mark.parametrize("start", STARTS)
def test_a_slow_teardown_fails_no_job_and_rank_0_may_save_after_the_others_have_left(start):
    def main():
        os.environ["EMULATED_NCCL_TEARDOWN_MS"] = str(int(SLOW_SECONDS * 1000))
        hvd.init()
        rank, gpu = hvd.rank(), Gpu()
        removed, kept = hvd.add_process_set([0, 1]), hvd.add_process_set([0, 2])
        if rank < 2:
            assert gpu.sum(1, process_set=removed) == 2
        hvd.remove_process_set(removed)
        if rank != 1:
            assert gpu.sum(1, process_set=kept) == 2
        if rank == 1:
            collectives.send(gpu.tensor(), 2)
        if rank == 2:
            collectives.recv(gpu.tensor(), 1)
        assert gpu.sum(1) == 3
        time.sleep(0.1 * rank)  # So each finds the others in the middle of their teardown.
        hvd.shutdown()

        # This time the GPUs are behind, and nobody calls shutdown().
        os.environ["EMULATED_NCCL_TEARDOWN_MS"] = "0"
        hvd.init()
        assert gpu.sum(1) == 3
        gpu.keep_busy(SLOW_SECONDS)
        gpu.queue_sum(2)
        if rank == 0:
            total = gpu.item()
            time.sleep(SLOW_SECONDS)
            say("saved", total)

    output = "\n".join(succeeds(STARTS[start](), main))
    assert "saved 6.0" in output
    assert "hvdcpp:" not in output


def test_an_elastic_job_restarts_from_the_commit_before_a_collective_that_hangs():
    def main():
        hvd.init()
        gpu, restarts = Gpu(), int(os.environ.get("HVDCPP_RESTARTS", 0))

        @hvd.elastic.run
        def train(state):
            say("starts at", state.total)
            while state.total < 6:
                if state.total == 2 and not restarts and hvd.rank() == 1:
                    gpu.hang()
                state.total += gpu.sum(1, name="loss")
                state.commit()
            say("ends at", state.total)

        train(hvd.elastic.ObjectState(total=0.0))

    output = "\n".join(succeeds(on_two_ranks("--min-np", "2", *STALL_LIMIT), main))
    assert [output.count(f"{event}.0") for event in ("starts at 0", "starts at 2", "ends at 6")] == [2, 2, 2]
    assert "in allreduce 'loss' on its GPU" in output
    assert "The job goes on waiting" in output


def hang_in_the_last_collective(outlasts_abort):
    hvd.init()
    gpu = Gpu()
    gpu.sum(1)
    gpu.hang(outlasts_abort)
    gpu.sum(1, name="loss")
    say("came free")


def test_a_job_fails_if_its_last_collective_hangs_although_no_call_is_left_to_raise():
    output = fails(on_two_ranks(*STALL_LIMIT), hang_in_the_last_collective, False)
    assert "in allreduce 'loss' on its GPU" in output
    assert "came free" in output
    assert "Do not trust what it has computed" in output


@pytest.mark.root
def test_a_rank_exits_if_not_even_an_abort_frees_its_gpu():
    command = [*on_hosts(2), *hvdrun("mpich", "-H", "host1,host2", *STALL_LIMIT)]
    output = fails(command, hang_in_the_last_collective, True)
    assert "in allreduce 'loss' on its GPU" in output
    assert "exits: its GPU still hangs 10 s after its collectives were aborted" in output
    assert "came free" not in output
