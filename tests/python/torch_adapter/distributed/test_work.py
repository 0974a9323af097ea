"""Work, futures and time limits."""

import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hvdcpp.torch as hvd
from support.devices import DEVICE
from support.distributed import in_world


def rank_0_first(start):
    """The result of `start()`, which rank 0 calls while the call cannot finish yet."""
    if dist.get_rank() == 0:
        started = start()
    hvd.barrier()
    return started if dist.get_rank() == 0 else start()


@in_world
def test_work_and_its_future():
    tensor = torch.ones(3)

    def start():
        work = dist.all_reduce(tensor, async_op=True)
        assert dist.get_rank() > 0 or not (work.is_completed() or work.get_future().done())
        return work

    work = rank_0_first(start)
    assert work.wait()
    assert work.wait()
    assert work.is_completed()
    assert work.get_future().done()
    for (result,) in (work.result(), work.get_future().value()):
        assert result.data_ptr() == tensor.data_ptr()
    assert tensor.tolist() == [dist.get_world_size()] * 3


@in_world
def test_callbacks_start_and_wait_for_further_collectives():
    def again(depth):
        def callback(future):
            (tensor,) = future.value()
            dist.all_reduce(tensor)
            following = dist.all_reduce(tensor, async_op=True).get_future()
            return following.then(again(depth - 1)).wait() if depth else following.wait()

        return callback

    future = rank_0_first(lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again(5)))
    assert future.wait()[0].item() == dist.get_world_size() ** 13


@in_world
def test_outputs_are_written_though_nobody_waits():
    size = dist.get_world_size()
    gathered, sparse = torch.zeros(size), torch.ones(2).to_sparse()
    dist.all_reduce(sparse, async_op=True)
    dist.all_gather_into_tensor(gathered, torch.ones(1), async_op=True)
    gc.collect()
    while not (gathered.all() and sparse._version):
        time.sleep(0.01)
    dist.barrier()
    assert sparse.to_dense().tolist() == [size, size]


@in_world
def test_finished_calls_let_go_of_their_tensors():
    for call in [
        lambda tensor: dist.all_reduce(tensor),
        lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
        lambda tensor: dist.group.WORLD.allreduce_coalesced([tensor, torch.ones(1)]).wait(),
        lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    ]:
        tensor = torch.ones(3)
        storage = weakref.ref(tensor.untyped_storage())
        call(tensor)
        del tensor
        if DEVICE == "cuda":  # A tensor that the GPU was still using goes with the next wait.
            torch.cuda.synchronize()
            dist.barrier(async_op=True).wait()
        while storage() is not None:  # The thread that completed the future may not have returned yet.
            time.sleep(0.01)


@in_world
def test_threads_use_groups_of_their_own():
    def count(group, tensor):
        for _ in range(50):
            dist.all_reduce(tensor.fill_(1), group=group)

    tensors = [torch.ones(length) for length in (1, 2, 3)]
    threads = [threading.Thread(target=count, args=(dist.new_group(), tensor)) for tensor in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.cat(tensors).tolist() == [dist.get_world_size()] * 6


@in_world
def test_a_wait_that_times_out_leaves_the_call_pending():
    tensor = torch.ones(1)

    def start():
        work = dist.all_reduce(tensor, async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"Timed out after 0\.05 s"):
                work.wait(timedelta(seconds=0.05))
        return work

    rank_0_first(start).wait()
    assert tensor.item() == dist.get_world_size()


@pytest.mark.parametrize("way", ["group", "options"])
@in_world
def test_a_time_limit_ends_the_group_alone(way):
    limit, options = timedelta(seconds=0.2), dist.AllreduceOptions()
    group = dist.new_group()
    if way == "options":
        options.timeout = limit
    else:
        group.set_timeout(limit)
    last = dist.get_world_size() - 1
    if dist.get_rank() != last:
        with pytest.raises(RuntimeError, match=rf"Timed out after 0\.2 s, waiting for rank {last}"):
            group.allreduce([torch.ones(1)], options).get_future().wait()
    dist.barrier()
    with pytest.raises(RuntimeError, match="Timed out"):
        dist.barrier(group)
    for work in (dist.barrier(group, async_op=True), dist.irecv(torch.ones(1), group=group)):
        for wait in (work.get_future().wait, work.wait):
            with pytest.raises(RuntimeError, match="Timed out"):
                wait()
