"""The torch.distributed backend on CUDA tensors: its streams, and the libraries that train through it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support import clients
from support.devices import keep_busy
from support.distributed import in_world


def batches():
    rows = 4 * dist.get_world_size()
    return [(torch.randn(rows, 8), torch.randn(rows, 3)) for _ in range(3)]


def late_on_rank_0():
    """A tensor to sum, which the GPU of rank 0 is still far from having when this returns."""
    dist.all_reduce(torch.ones(1))  # The first call makes the communicator, for which the host waits.
    ones, tensor = torch.ones(1000), torch.zeros(1000)
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        keep_busy(0.2)
    return tensor.copy_(ones)


@in_world
def test_the_buffer_for_a_list_of_outputs_comes_from_torchs_allocator():
    outputs = [torch.zeros(1001)[:1000] for _ in range(dist.get_world_size())]
    tensor = torch.full([1000], float(dist.get_rank()))
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    dist.all_gather(outputs, tensor)
    assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before >= len(outputs) * tensor.nbytes
    assert [output.unique().item() for output in outputs] == list(range(len(outputs)))


@pytest.mark.parametrize("how", ["wait", "future", "callback", "is_completed"])
@in_world
def test_each_way_of_waiting_holds_back_the_current_stream(how):
    consumer, tensor = torch.cuda.Stream(), late_on_rank_0()
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future()
    with torch.cuda.stream(consumer):
        if how == "wait":
            work.wait()
        elif how == "future":
            future.wait()
        elif how == "callback":
            tensor = future.then(lambda done: done.value()[0].clone()).wait()
        else:
            with torch.cuda.stream(torch.cuda.Stream()):
                future.wait()
            assert work.is_completed()
        assert tensor.tolist() == [dist.get_world_size()] * 1000


@in_world
def test_a_future_that_is_asked_for_after_a_wait_holds_back_other_streams():
    consumer, tensor = torch.cuda.Stream(), late_on_rank_0()
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    with torch.cuda.stream(consumer):
        work.get_future().wait()
        assert tensor.tolist() == [dist.get_world_size()] * 1000


@pytest.mark.parametrize("hook", [None, "allreduce", "fp16_compress"])
@in_world
def test_ddp(hook):
    model, data = clients.network(), batches()
    expected = clients.trained_alone(model, data)
    wrapped = DistributedDataParallel(model, [torch.cuda.current_device()], bucket_cap_mb=0.0001)
    if hook:
        wrapped.register_comm_hook(None, getattr(default_hooks, f"{hook}_hook"))
    clients.train(wrapped, [clients.share(batch) for batch in data])
    assert_close(model.state_dict(), expected, rtol=0, atol=1e-3 if hook == "fp16_compress" else 1e-5)


@in_world
def test_ddp_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 3))
    data = [(torch.randint(9, [len(targets)]), targets) for _, targets in batches()]
    alone = copy.deepcopy(model)
    for trained, rows in [(alone, data), (DistributedDataParallel(model), list(map(clients.share, data)))]:
        clients.train(trained, rows, torch.optim.SGD(trained.parameters(), 0.1))
    assert_close(model.state_dict(), alone.state_dict())


@in_world
def test_fsdp2_which_gathers_and_reduces_on_streams_of_its_own():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, data = clients.network(), batches()
    expected = clients.trained_alone(model, data)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    clients.train(model, [clients.share(batch) for batch in data])
    assert_close(clients.whole_state(model), expected)


@in_world
def test_objects_barriers_and_a_ring_of_sends():
    rank, size = dist.get_rank(), dist.get_world_size()
    gathered, received = [None] * size, torch.zeros(2)
    dist.all_gather_object(gathered, f"rank {rank}")
    assert gathered == [f"rank {each}" for each in range(size)]
    dist.barrier(device_ids=[torch.cuda.current_device()])
    ring = [
        dist.P2POp(dist.isend, torch.full([2], float(rank)), (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.tolist() == [(rank - 1) % size] * 2
