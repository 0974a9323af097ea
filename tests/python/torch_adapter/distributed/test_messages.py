"""Send and receive, and the monitored barrier, which is made of them."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hvdcpp.torch as hvd
from support.distributed import in_world


@pytest.mark.every_backend
@in_world
def test_tags_order_and_any_source():
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank > 0:
        sends = [dist.isend(torch.tensor([rank, n]), 0, tag=tag) for n, tag in enumerate([1, 2, 1])]
        assert all(send.wait() for send in sends)
        dist.send(torch.tensor([rank, 3]), 0, tag=3)
        dist.send_object_list([{"from": rank}], 0)
        return
    tensor = torch.empty(2, dtype=torch.int64)
    for source in range(1, size):
        for tag, number in [(2, 1), (1, 0), (1, 2)]:
            assert dist.recv(tensor, source, tag=tag) == source
            assert tensor.tolist() == [source, number]
    sources = []
    for _ in range(1, size):
        sources.append(dist.recv(tensor, tag=3))
        assert tensor.tolist() == [sources[-1], 3]
    assert sorted(sources) == list(range(1, size))
    for source in sources:
        objects = [None]
        dist.recv_object_list(objects, source)
        assert objects == [{"from": source}]
    assert tensor._version == 0


@pytest.mark.every_backend
@in_world
def test_a_batch_in_both_directions():
    rank, size = dist.get_rank(), dist.get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    own, received = torch.full((300_000,), float(rank)), torch.empty(2, 300_000)
    batch = [
        dist.P2POp(dist.isend, own, after),
        dist.P2POp(dist.isend, own + 10, before, tag=1),
        dist.P2POp(dist.irecv, received[0], before),
        dist.P2POp(dist.irecv, received[1], after, tag=1),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [row.unique().tolist() for row in received] == [[before], [after + 10]]


@in_world
def test_any_source_in_a_subgroup_gives_the_global_rank():
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    group = dist.new_group([last - 1, last])
    if rank == last:
        dist.send(torch.ones(1), last - 1, group)
    elif rank == last - 1:
        assert dist.recv(torch.empty(1), group=group) == last


@pytest.mark.parametrize("wait_all_ranks", [False, True])
@in_world
def test_monitored_barrier_names_the_missing_rank(wait_all_ranks):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    group = dist.new_group()
    dist.monitored_barrier(group, timedelta(seconds=20), wait_all_ranks)
    if rank != last:
        missing = f"Rank{'s' * wait_all_ranks} {last} failed to pass monitoredBarrier in 300 ms"
        with pytest.raises(hvd.HorovodInternalError, match="successfully reached" if rank else missing):
            dist.monitored_barrier(group, timedelta(seconds=0.3), wait_all_ranks)
    dist.monitored_barrier()
