"""Jobs of more than 8 ranks on one host, which negotiate and move small tensors through trees.

Rank 0 is the root of the job's tree, and from 10 ranks on, rank 1 lies between rank 2 and the root.
"""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import env, fails, succeeds
from mpi.rank import say, total
from support import script

pytestmark = pytest.mark.slow


def terms(rank, length):
    return np.random.default_rng(rank).standard_normal(length).astype(np.float32)


def check_sums(ranks):
    # The docs promise this order, for a tensor that travels alone and for one among large ones.
    groups = [sum(terms(peer, 5) for peer in ranks[first : first + 8]) for first in range(0, len(ranks), 8)]
    small, large = terms(hvd.rank(), 5), np.ones(100_000, np.float32)
    assert np.array_equal(hvd.allreduce(small, op=hvd.Sum), sum(groups))
    assert np.array_equal(hvd.grouped_allreduce([large, small], op=hvd.Sum)[1], sum(groups))
    for value in (np.float16(60_000), np.int8(127), np.int64(2**63 - 1)):
        assert hvd.allreduce(np.full(3, value)).tolist() == [value] * 3


def check_other_collectives(ranks):
    rank, size = hvd.rank(), len(ranks)
    assert hvd.broadcast(np.array([rank]), 13) == 13
    assert hvd.allgather(np.full(rank % 3, rank)).tolist() == [r for r in ranks for _ in range(r % 3)]
    assert hvd.alltoall(np.arange(size) + 100 * rank).tolist() == [rank + 100 * r for r in ranks]
    assert hvd.reducescatter(np.arange(size), op=hvd.Sum) == rank * size
    received = np.zeros(1, int)
    sending = hvd.send_async(np.array([rank]), (rank + 1) % size)
    hvd.recv(received, (rank - 1) % size)
    hvd.synchronize(sending)
    assert received == (rank - 1) % size
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 2: +\[2\]"):
        hvd.allreduce(np.zeros(2 if rank == 2 else 1))


def wake_ups_of_the_background_thread():
    tasks = Path("/proc/self/task").iterdir()
    (task,) = (task for task in tasks if (task / "comm").read_text() == "hvd-coordinator\n")
    return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text(), re.M)[1])


def check_that_idle_ranks_sleep():
    hvd.barrier()
    # A rank that had a timer would never stay asleep for this long.
    for _ in range(20):
        before = wake_ups_of_the_background_thread()
        time.sleep(0.3)
        if wake_ups_of_the_background_thread() == before:
            return
    raise AssertionError("the background thread keeps waking")


def work_and_lose_the_top_of_the_tree():
    hvd.init()
    rank, ranks = hvd.rank(), range(hvd.size())
    check_sums(ranks)
    check_other_collectives(ranks)
    check_that_idle_ranks_sleep()
    for step in range(rank):
        assert total(1) == len(ranks) - 1 - step
    assert hvd.join() == ranks[-1]

    rest = hvd.add_process_set(ranks[2:])
    pids = hvd.allgather_object(os.getpid())
    if rank == 0:
        return
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    while Path(f"/proc/{pids[0]}").exists() or ") T " not in Path(f"/proc/{pids[1]}/stat").read_text():
        time.sleep(0.05)
    say("total", sum(total(1, process_set=rest) for _ in range(20)))
    if rank == 2:
        os.kill(pids[1], signal.SIGCONT)


def test_seventeen_ranks_work_and_a_set_outlives_ranks_that_exit_or_stop():
    lines = succeeds(script.hvdrun(17), work_and_lose_the_top_of_the_tree)
    assert [line.split()[1:] for line in lines] == [["total", "300"]] * 15


def deadlock_and_then_lose_rank_one():
    hvd.init()
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s)deadlock.*rank 2 waits in allreduce 'other'"):
        total(1, name="other" if hvd.rank() == 2 else "loss")
    hvd.shutdown()
    hvd.init()
    total(1)
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    total(1)


def test_a_deadlock_is_reported_and_a_killed_inner_node_is_named():
    output = fails(script.hvdrun(10), deadlock_and_then_lose_rank_one)
    assert re.match(r"hvdrun: rank 1 on .*SIGKILL", output.splitlines()[-1])


def stop_rank_one():
    hvd.init()
    total(1)
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    total(1)


def test_a_stopped_inner_node_is_the_only_rank_named():
    output = fails([*env(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=2), *script.hvdrun(10)], stop_rank_one)
    assert set(re.findall(r"(rank.*): does not answer", output)) == {"rank 1"}
    assert output.splitlines()[-1].startswith("hvdrun: rank 1 on ")
