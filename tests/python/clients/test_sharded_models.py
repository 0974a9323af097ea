"""FSDP2, DTensor, tensor parallelism and pipelining, against one process on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from support.clients import (
    batches,
    client,
    everywhere,
    loss,
    network,
    on_one_host,
    on_two_hosts,
    sgd,
    share,
    start,
    train,
    trained_alone,
    whole_state,
)

pytestmark = pytest.mark.slow


def shard_layers(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)


def split_layers(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(model, mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})


@everywhere
@client("ALLGATHER", "REDUCESCATTER", "ALLREDUCE")
def test_fsdp2_with_clipping(backend):
    _, size = start(backend)
    model = network()
    reference = copy.deepcopy(model)
    shard_layers(model, init_device_mesh("cpu", (size,)))
    optimizers = [sgd(model), sgd(reference)]
    for batch in batches():
        loss(model, share(batch)).backward()
        loss(reference, batch).backward()
        norm, expected = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
        assert_close(norm.full_tensor(), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole_state(model), whole_state(reference))


@everywhere
@client("ALLREDUCE")
def test_hsdp(backend):
    _, size = start(backend)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    shard_layers(model, init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard")))
    train(model, [share(batch) for batch in data])
    assert_close(whole_state(model), expected)


@on_one_host
@client("SCATTER", "BROADCAST", "ALLGATHER", "REDUCESCATTER", "ALLREDUCE")
def test_dtensor_changes_between_all_placements(backend):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    rank, size = start(backend)
    mesh = init_device_mesh("cpu", (size,))
    whole = torch.randn(5, 7)
    placements = [Replicate(), Shard(0), Shard(1)]
    sources = [distribute_tensor(whole + rank, mesh, [placement]) for placement in placements]
    sources.append(DTensor.from_local(whole / size, mesh, [Partial()]))
    for source in sources:
        for placement in placements:
            assert_close(source.redistribute(mesh, [placement]).full_tensor(), whole)


@on_one_host
@client("SCATTER", "ALLREDUCE")
def test_tensor_parallelism(backend):
    _, size = start(backend)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    split_layers(model, init_device_mesh("cpu", (size,)))
    train(model, data)
    assert_close(whole_state(model), expected)


@on_two_hosts
@client("ALLGATHER", "REDUCESCATTER", "ALLREDUCE")
def test_tensor_parallelism_within_hosts_and_fsdp2_between_them(backend):
    start(backend)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    split_layers(model, mesh["tensor"])
    shard_layers(model, mesh["data"])
    train(model, [share(batch, mesh["data"].get_group()) for batch in data])
    assert_close(whole_state(model), expected)


@everywhere
@pytest.mark.parametrize(("schedule", "stages_per_rank"), [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2)])
@client("SEND", "RECEIVE")
def test_pipelining(backend, schedule, stages_per_rank):
    from torch.distributed import pipelining

    rank, size = start(backend)
    count = size * stages_per_rank
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count - 1)), network())
    data = batches()
    expected = trained_alone(model, data)
    own = range(rank, count, size)
    stages = [pipelining.PipelineStage(model[index], index, count, torch.device("cpu")) for index in own]
    pipeline = getattr(pipelining, f"Schedule{schedule}")(
        stages if stages_per_rank > 1 else stages[0], n_microbatches=4, loss_fn=nn.MSELoss()
    )
    optimizer = sgd(model)
    for inputs, targets in data:
        optimizer.zero_grad()
        pipeline.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)
        optimizer.step()
    for index in own:
        for key, tensor in model[index].state_dict().items():
            assert_close(tensor, expected[f"{index}.{key}"])


@on_one_host
@pytest.mark.parametrize("saver", ["blocking", "thread", "process"])
@client("GATHER", "SCATTER")
def test_a_checkpoint_resumes_training(backend, saver, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    _, size = start(backend)
    first, second, data = network(), network(), batches(4)
    expected = trained_alone(first, data)
    data = [share(batch) for batch in data]
    mesh = init_device_mesh("cpu", (size,))
    for model in (first, second):
        shard_layers(model, mesh)

    optimizer = sgd(first)
    train(first, data[:2], optimizer)
    state = dict(zip(["model", "optimizer"], get_state_dict(first, optimizer)))
    if saver == "blocking":
        dcp.save(state, checkpoint_id=tmp_path)
    else:
        saving = dcp.async_save(
            state,
            checkpoint_id=tmp_path,
            # A thread's collectives would mix with those of training, so it needs a group of its own.
            process_group=torch.distributed.new_group(),
            async_checkpointer_type=AsyncCheckpointerType(saver),
        )
        train(first, data[2:], optimizer)
        saving.result()
        assert_close(whole_state(first), expected)

    optimizer = sgd(second)
    state = dict(zip(["model", "optimizer"], get_state_dict(second, optimizer)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(second, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(second, data[2:], optimizer)
    assert_close(whole_state(second), expected)
