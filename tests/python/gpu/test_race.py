"""A training step against DistributedDataParallel's on NCCL, in turns within one job."""

import copy
import statistics
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvdcpp.torch as hvd

# The width and the number of layers.
MODELS = {"wide": (2048, 6), "deep": (128, 200)}
ROUNDS, STEPS_PER_ROUND = 7, 5
# The target is 1. The rest allows for the noise between two medians.
HIGHEST_RATIO = 1.1


def stepper(forward, optimizer, inputs):
    def step():
        optimizer.zero_grad()
        forward(inputs).square().mean().backward()
        optimizer.step()

    return step


def seconds_per_step(step):
    torch.cuda.synchronize()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS_PER_ROUND


def race(width, layers):
    ours = nn.Sequential(
        *(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh()))
    ).cuda()
    theirs = copy.deepcopy(ours)
    inputs = torch.randn(hvd.size(), 64, width)[hvd.rank()].cuda()
    ddp = DistributedDataParallel(theirs, gradient_as_bucket_view=True)
    steps = [
        stepper(ours, hvd.DistributedOptimizer(torch.optim.SGD(ours.parameters(), lr=1.0)), inputs),
        stepper(ddp, torch.optim.SGD(theirs.parameters(), lr=1.0), inputs),
    ]
    _warm_up, *rounds = ([seconds_per_step(step) for step in steps] for _ in range(1 + ROUNDS))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    return [statistics.median(samples) for samples in zip(*rounds)]


def race_in_a_process_group(store, model):
    # torch.distributed expects its own tensors to start on the CPU.
    with torch.device("cpu"):
        dist.init_process_group("nccl", init_method=store, rank=hvd.rank(), world_size=hvd.size())
        try:
            return race(*MODELS[model])
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("model", MODELS)
def test_a_step_gives_ddps_weights_and_is_no_slower(job, model, tmp_path, capsys):
    arguments = {"store": f"file://{tmp_path}/store", "model": model}
    ours, ddp = map(max, zip(*job.run(race_in_a_process_group, arguments, time_limit=90)))
    with capsys.disabled():
        print(f"\n{model}: hvdcpp {1e3 * ours:.2f} ms, DDP {1e3 * ddp:.2f} ms a step")
    assert ours <= HIGHEST_RATIO * ddp
