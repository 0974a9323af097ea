"""Starting and stopping the runtime within processes that live on."""

import os
import socket
from pathlib import Path

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_runtime_works, last_rank

pytestmark = pytest.mark.every_backend


def restart():
    hvd.barrier()
    hvd.shutdown()
    hvd.init()


def test_ranks_are_those_that_the_launcher_gave_out(job):
    def numbers():
        return hvd.rank(), hvd.size(), int(os.environ["HOROVOD_RANK"])

    assert job.run(numbers) == [(rank, job.setup.ranks, rank) for rank in range(job.setup.ranks)]


@on_ranks
def test_local_and_cross_ranks_follow_from_the_hosts():
    hosts = hvd.allgather_object(socket.gethostname())
    local_ranks = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    cross_group = [rank for rank in all_ranks() if local_ranks[rank] == local_ranks[hvd.rank()]]
    assert (hvd.local_rank(), hvd.local_size()) == (local_ranks[hvd.rank()], hosts.count(hosts[hvd.rank()]))
    assert (hvd.cross_rank(), hvd.cross_size()) == (cross_group.index(hvd.rank()), len(cross_group))


@on_ranks
def test_a_second_init_does_nothing():
    handle = hvd.allreduce_async(torch.ones(1))
    if hvd.rank() == 0:
        hvd.init()
    assert hvd.synchronize(handle).item() == 1


@on_ranks
def test_shutdown_may_be_called_twice():
    assert hvd.is_initialized()
    hvd.barrier()
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized()
    with pytest.raises(ValueError, match="has not been initialized"):
        hvd.rank()
    hvd.init()
    assert_runtime_works()


@on_ranks
def test_shutdown_drops_handles_and_names():
    handle = hvd.allreduce_async(torch.ones(1), name=f"left by rank {hvd.rank()}")
    if hvd.rank() == 0:
        hvd.allreduce_async(torch.ones(1))
    restart()
    assert hvd.synchronize(handle) is None
    for rank in all_ranks():
        assert hvd.allreduce(torch.zeros(2), name=f"left by rank {rank}").tolist() == [0, 0]
    assert_runtime_works()


@on_ranks
def test_a_hundred_restarts_leak_nothing():
    def resources():
        mappings = Path("/proc/self/maps").read_text().count("/memfd:")
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings

    def cycle(number):
        restart()
        assert hvd.allreduce(torch.tensor(number), name="cycle", op=hvd.Sum).item() == number * hvd.size()

    cycle(0)
    before = resources()
    for number in range(100):
        cycle(number)
    # Some slack, for what is still being closed; a leak would show a hundredfold.
    growth = [now - then for now, then in zip(resources(), before)]
    assert max(growth) < 10, f"descriptors, threads and mappings grew by {growth}"


@on_ranks
def test_a_rank_that_shuts_down_is_named_to_those_that_wait_for_it():
    leaver = last_rank()
    if hvd.rank() != leaver:
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match="Horovod has been shut down") as raised:
                hvd.allreduce(torch.ones(1))
            assert f"rank {leaver}" in str(raised.value)
    hvd.shutdown()
    hvd.init()
    assert_runtime_works()


@on_ranks
def test_a_rank_that_shuts_down_at_once_does_not_spoil_the_last_result():
    for _ in range(10):
        total = hvd.allreduce(torch.ones(200_000), op=hvd.Sum)
        size = hvd.size()
        hvd.shutdown()
        hvd.init()
        assert total.unique().tolist() == [size]
