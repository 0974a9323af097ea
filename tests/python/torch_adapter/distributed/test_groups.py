"""Making and destroying groups, and groups beside those of other backends."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import hvdcpp.torch as hvd
from support.distributed import in_world, world
from support.job import on_ranks


def members(group=None):
    """The global ranks in the group's order, as an all-gather finds them."""
    ranks = torch.empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_into_tensor(ranks, torch.tensor([dist.get_rank()]), group)
    return ranks.tolist()


@pytest.mark.every_backend
@in_world
def test_subgroups_are_made_by_their_members_alone():
    rank, size = dist.get_rank(), dist.get_world_size()
    for ranks in ([0], [0, size - 1], list(range(1, size))):
        group = dist.new_group(ranks)
        assert rank not in ranks or members(group) == ranks
    if rank >= size - 2:
        for _ in range(2):  # torch may give the second group the name of the first.
            group = dist.new_group([size - 2, size - 1], use_local_synchronization=True)
            assert members(group) == [size - 2, size - 1]
            dist.destroy_process_group(group)


@in_world
def test_duplicate_groups_each_have_their_own_order_of_calls():
    calls = [(dist.new_group(), torch.ones(length)) for length in (1, 2)]
    works = [
        dist.all_reduce(tensor, group=group, async_op=True)
        for group, tensor in (calls if dist.get_rank() else reversed(calls))
    ]
    assert all(work.wait() for work in works)
    assert torch.cat([tensor for _, tensor in calls]).tolist() == [dist.get_world_size()] * 3


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="this torch sorts all ranks"
)
@in_world
def test_unsorted_and_split_groups():
    rank, backwards = dist.get_rank(), list(reversed(range(dist.get_world_size())))
    unsorted = dist.new_group(backwards, sort_ranks=False)
    assert members(unsorted) == backwards
    tensor = torch.tensor([rank])
    dist.broadcast(tensor, 0, unsorted)
    assert tensor.item() == 0

    assert members(dist.split_group(unsorted, [backwards])) == sorted(backwards)
    halves = [backwards[:1], backwards[1:]]
    assert members(dist.split_group(split_ranks=halves)) == halves[rank != backwards[0]]
    alone = dist.split_group(split_ranks=[[1]], timeout=timedelta(seconds=7))
    if rank == 1:
        assert members(alone) == [1]
        assert alone._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=7)
    else:
        assert alone == dist.GroupMember.NON_GROUP_MEMBER


@in_world
def test_device_mesh():
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("data", "model"))
    assert members(mesh.get_group("data")) == list(range(dist.get_world_size()))
    assert members(mesh.get_group("model")) == [dist.get_rank()]
    assert "hvdcpp" in dist.get_backend(mesh.get_group("model"))


@pytest.mark.parametrize("backend", ["cpu:hvdcpp,cuda:gloo", "cuda:gloo,cpu:hvdcpp", "cuda:hvdcpp,cpu:gloo"])
@on_ranks
def test_a_backend_for_each_device(backend):
    with world(backend):
        for group in (dist.group.WORLD, dist.new_group()):
            names = {name: group._get_backend(torch.device(name)).name() for name in ("cpu", "cuda")}
            assert names == dict(pair.split(":") for pair in backend.split(","))
            assert dist.get_backend(group) == backend
            assert members(group) == list(range(hvd.size()))
            dist.barrier(group)


@on_ranks
def test_torchs_debug_mode():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        with world():
            assert members(dist.new_group()) == members() == list(range(hvd.size()))
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


@in_world
def test_destroying_a_group_fails_what_only_some_members_started():
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True) if dist.get_rank() == 0 else None
    dist.destroy_process_group(group)
    if work is not None:
        with pytest.raises(RuntimeError, match="has destroyed this group"):
            work.wait()


@on_ranks
def test_our_group_in_a_world_of_gloo():
    with world("gloo"):
        group = dist.new_group([0, 1], backend="hvdcpp")
        assert hvd.rank() > 1 or members(group) == [0, 1]
        assert members() == list(range(hvd.size()))


@on_ranks
def test_destroy_and_init_again_beside_hvd():
    for _ in range(3):
        with world():
            group, tensor = dist.new_group(), torch.ones(1)
            dist.all_reduce(tensor, group=group, async_op=True)
            dist.destroy_process_group(group)  # It waits for the all-reduce.
            assert hvd.allreduce(tensor).item() == hvd.size()
            with pytest.raises(RuntimeError, match="destroyed"):
                group.allreduce([tensor])
            assert members() == list(range(hvd.size()))
