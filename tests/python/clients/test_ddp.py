"""DistributedDataParallel and what builds on it, against one process on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support.clients import (
    batches,
    client,
    everywhere,
    loss,
    network,
    on_one_host,
    sgd,
    share,
    start,
    train,
    trained_alone,
)

pytestmark = pytest.mark.slow


@everywhere
@pytest.mark.parametrize(
    "options",
    [{}, {"static_graph": True}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0001}],
    ids=["plain", "static", "small-buckets"],
)
@client("BROADCAST", "ALLREDUCE")
def test_ddp(backend, options):
    rank, _ = start(backend)
    model, data = network(), batches()
    model.register_buffer("statistics", torch.rand(3))
    expected = trained_alone(model, data)
    for tensor in model.state_dict().values():
        tensor += rank  # DDP overwrites it with rank 0's.
    train(DistributedDataParallel(model, **options), [share(batch) for batch in data])
    assert_close(model.state_dict(), expected)


@everywhere
@pytest.mark.parametrize(("hook", "tolerance"), [("allreduce", 1e-5), ("fp16_compress", 1e-3)])
@client("ALLREDUCE")
def test_communication_hooks(backend, hook, tolerance):
    start(backend)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.0001)
    wrapped.register_comm_hook(None, getattr(default_hooks, f"{hook}_hook"))
    train(wrapped, [share(batch) for batch in data])
    assert_close(model.state_dict(), expected, rtol=0, atol=tolerance)


@on_one_host
@client("ALLREDUCE")
def test_powersgd_whose_callbacks_wait_for_further_collectives(backend):
    start(backend)
    # With the same inputs in every row the gradient has rank 1, so compressing it loses nothing.
    model = nn.Linear(8, 3)
    data = [(inputs[:1].expand(16, 8), targets) for inputs, targets in batches(5)]
    expected = trained_alone(model, data)
    wrapped = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(wrapped, [share(batch) for batch in data])
    assert state.total_numel_after_compression < state.total_numel_before_compression
    assert_close(model.state_dict(), expected, rtol=0, atol=1e-4)


@on_one_host
@client("ALLREDUCE")
def test_accumulation(backend):
    start(backend)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    wrapped, optimizer = DistributedDataParallel(model), sgd(model)
    for batch in data:
        first, second = zip(*(rows.chunk(2) for rows in share(batch)))
        optimizer.zero_grad()
        with wrapped.no_sync():
            (loss(wrapped, first) / 2).backward()
        (loss(wrapped, second) / 2).backward()
        optimizer.step()
    assert_close(model.state_dict(), expected)


@everywhere
@client("ALLREDUCE", "BROADCAST")
def test_join_when_the_last_rank_has_one_batch_more(backend):
    rank, size = start(backend)
    model, (*data, extra) = network(), batches(4)
    reference = copy.deepcopy(model)
    optimizer = sgd(reference)
    train(reference, data, optimizer)
    optimizer.zero_grad()
    (loss(reference, extra) / size).backward()
    optimizer.step()

    wrapped = DistributedDataParallel(model)
    with wrapped.join():
        train(wrapped, [share(batch) for batch in data] + [extra] * (rank == size - 1))
    assert_close(model.state_dict(), reference.state_dict())


class Heads(nn.Module):
    """Runs one head of several. The last one is never used."""

    def __init__(self, count):
        super().__init__()
        self.heads = nn.ModuleList(network() for _ in range(count + 1))

    def forward(self, inputs, head):
        return self.heads[head](inputs)


@everywhere
@client("ALLREDUCE")
def test_parameters_that_some_ranks_or_all_leave_unused(backend):
    rank, size = start(backend)
    model = Heads(size)
    reference = copy.deepcopy(model)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizers = [sgd(model), sgd(reference)]
    for inputs, targets in batches():
        nn.functional.mse_loss(wrapped(inputs.chunk(size)[rank], rank), targets.chunk(size)[rank]).backward()
        outputs = [reference(rows, head) for head, rows in enumerate(inputs.chunk(size))]
        nn.functional.mse_loss(torch.cat(outputs), targets).backward()
        assert model.heads[-1][0].weight.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.state_dict(), reference.state_dict())


@on_one_host
@client("ALLREDUCE", "BROADCAST")
def test_zero_redundancy_optimizer(backend):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    rank, _ = start(backend)
    model, data = network(), batches()
    reference = copy.deepcopy(model)
    whole = sgd(reference)
    train(reference, data, whole)

    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    train(DistributedDataParallel(model), [share(batch) for batch in data], sharded)
    assert_close(model.state_dict(), reference.state_dict())
    sharded.consolidate_state_dict(to=0)
    if rank == 0:
        assert_close(sharded.state_dict()["state"], whole.state_dict()["state"])
