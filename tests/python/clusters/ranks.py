"""What the ranks do in the tests of both Ray and Spark."""

import os
import signal
import socket
import subprocess
import time

import numpy as np

import hvdcpp.numpy as hvd

STEPS = 8
# Twelve samples divide evenly among one to four ranks, so the result does not depend on their number.
INPUTS = np.random.default_rng(0).normal(size=(12, 3))
TARGETS = INPUTS @ [1.0, -2.0, 3.0]


def gradient(weights, rank=0, size=1):
    inputs, targets = INPUTS[rank::size], TARGETS[rank::size]
    return inputs.T @ (inputs @ weights - targets) / len(inputs)


def assert_trained(weights):
    """They must be those of one process with all the samples."""
    expected = np.zeros(3)
    for _ in range(STEPS):
        expected -= 0.1 * gradient(expected)
    np.testing.assert_allclose(weights, expected, rtol=1e-12)


def train_with_torch():
    """Trains under Horovod's API and then under torch's, and returns the rank's host and both results."""
    import torch
    import torch.distributed as dist

    import hvdcpp.torch

    def train(wrap):
        model = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(model.weight)
        forward, optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
        share = slice(int(os.environ["RANK"]), None, int(os.environ["WORLD_SIZE"]))
        for _ in range(STEPS):
            optimizer.zero_grad()
            errors = forward(torch.tensor(INPUTS[share]))[:, 0] - torch.tensor(TARGETS[share])
            (errors.square().mean() / 2).backward()
            optimizer.step()
        return model.weight[0].tolist()

    dist.init_process_group("hvdcpp")
    with_ddp = train(lambda model, optimizer: (torch.nn.parallel.DistributedDataParallel(model), optimizer))
    hvdcpp.torch.init()
    with_horovod = train(lambda model, optimizer: (model, hvdcpp.torch.DistributedOptimizer(optimizer)))
    dist.destroy_process_group()
    return socket.gethostname(), with_ddp, with_horovod


def place():
    """The rank's host and its place in the job, which the variables must state too."""
    hvd.init()
    names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    numbers = [getattr(hvd, name)() for name in names]
    assert numbers == [int(os.environ[f"HOROVOD_{name.upper()}"]) for name in names]
    assert numbers[:4] == [
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    ]
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == hvd.size()
    return socket.gethostname(), *numbers


def assert_two_by_two(places):
    hosts = [host for host, *_ in places]
    assert hosts in (["host1"] * 2 + ["host2"] * 2, ["host2"] * 2 + ["host1"] * 2)
    assert [numbers for _, *numbers in places] == [[rank, 4, rank % 2, 2, rank // 2, 2] for rank in range(4)]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError("no samples")


class UnloadableError(Exception):
    """It pickles, but unpickling calls it with only one argument."""

    def __init__(self, name, count):
        super().__init__(f"{count} {name}")


def return_unloadable(_executable):
    return [UnloadableError("samples", 0)]


def raise_unloadable(_executable):
    raise UnloadableError("samples", 0)


def power_off():
    subprocess.run(["power-off", socket.gethostname()], check=True)
    time.sleep(600)


def lose_a_rank(victim, fault):
    hvd.init()
    hvd.barrier()
    if hvd.rank() == victim:
        fault()
    hvd.allreduce(np.ones(1))


def train_elastic(victim=None, fault=die, on_step=lambda state: None):
    """The fault hits the rank `victim`, or the first rank on the host of that name, after the third commit.

    Returns the weights, the number of ranks at each step, and the step at which this process began.
    """
    hvd.init()
    is_victim = victim == hvd.rank() or (victim == socket.gethostname() and hvd.local_rank() == 0)

    @hvd.elastic.run
    def train(state):
        first_step = state.step
        while state.step < STEPS:
            state.weights -= 0.1 * hvd.allreduce(gradient(state.weights, hvd.rank(), hvd.size()))
            if is_victim and state.step == 3 and os.environ["HVDCPP_RESTARTS"] == "0":
                fault()
            hvd.barrier()
            state.sizes.append(hvd.size())
            state.step += 1
            state.commit()
            on_step(state)
        return state.weights, state.sizes, first_step

    return train(hvd.elastic.ObjectState(step=0, weights=np.zeros(3), sizes=[]))


def grow_at_third_commit(ask_for_a_slot, state):
    """For `on_step`, in a job that starts with one rank."""
    if state.step == 3 and hvd.size() == 1:
        ask_for_a_slot()
        while True:
            state.check_host_updates()
            time.sleep(0.05)


def assert_resumed(results, size_before, size_after):
    assert len(results) == size_after
    for weights, sizes, first_step in results:
        assert_trained(weights)
        assert (sizes, first_step) == ([size_before] * 3 + [size_after] * (STEPS - 3), 3)
