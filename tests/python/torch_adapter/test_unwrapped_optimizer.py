"""The warning about an optimizer that trains broadcast weights, and was never wrapped."""

import contextlib
import gc
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.devices import KIND
from support.job import on_ranks
from support.script import hvdrun, run_script
from support.tensors import assert_runtime_works
from support.training import batch_loss, momentum_sgd, network

WARNING = "is not a DistributedOptimizer"


def broadcast_network():
    model = network()
    hvd.broadcast_parameters(model.state_dict())
    return model


def train(model, optimizer, steps=5, before_step=lambda: None, after_step=lambda: None):
    for step in range(steps):
        optimizer.zero_grad()
        batch_loss(model, hvd.rank(), step).backward()
        before_step()
        optimizer.step()
        after_step()


@contextlib.contextmanager
def warnings_given():
    texts = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in seen if WARNING in str(warning.message)]


@pytest.mark.every_backend
@on_ranks
def test_every_rank_is_warned_once():
    model = broadcast_network()
    with warnings_given() as texts:
        train(model, momentum_sgd(model.parameters()), steps=9, after_step=hvd.barrier)
    (text,) = texts
    assert f"rank {(hvd.rank() - 1) % hvd.size()} and rank {hvd.rank()} have drifted apart" in text
    assert "'0.weight'" in text


@on_ranks
def test_the_second_of_two_optimizers_is_found():
    model = nn.Sequential(network(), network())
    hvd.broadcast_parameters(model)
    wrapped = hvd.DistributedOptimizer(momentum_sgd(model[0].parameters()))
    with pytest.warns(RuntimeWarning, match=rf"'1\.0\.weight' {WARNING}"):
        train(model, momentum_sgd(model[1].parameters()), after_step=wrapped.step)


@on_ranks
def test_drift_that_begins_after_a_warm_up_is_found():
    model = broadcast_network()
    optimizer = momentum_sgd(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step >= 5)
    with pytest.warns(RuntimeWarning, match=WARNING):
        train(model, optimizer, steps=17, before_step=hvd.barrier, after_step=schedule.step)


def average_gradients_by_hand():
    model = broadcast_network()
    optimizer = momentum_sgd(model.parameters())
    train(model, optimizer, before_step=lambda: hvd.grouped_allreduce_([p.grad for p in model.parameters()]))


def average_weights_after_each_step():
    model = broadcast_network()
    weights = [parameter.detach() for parameter in model.parameters()]
    train(model, momentum_sgd(model.parameters()), after_step=lambda: hvd.grouped_allreduce_(weights))


def broadcast_after_each_step():
    model = broadcast_network()
    train(model, momentum_sgd(model.parameters()), after_step=lambda: hvd.broadcast_parameters(model))


def train_a_head_that_was_not_broadcast():
    body, head = broadcast_network(), network()
    wrapped = hvd.DistributedOptimizer(momentum_sgd(body.parameters()))
    train(nn.Sequential(body, head), momentum_sgd(head.parameters()), after_step=wrapped.step)


def train_alone_before_the_second_broadcast():
    model = broadcast_network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, optimizer, steps=1 if hvd.rank() == 0 else 0)
    hvd.broadcast_parameters(model)
    train(model, optimizer, before_step=lambda: hvd.grouped_allreduce_([p.grad for p in model.parameters()]))


def drive_a_plain_optimizer_within_a_process_set():
    class Driver(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = broadcast_network()
    sets = [hvd.add_process_set([0]), hvd.add_process_set(range(1, hvd.size()))]
    driver = Driver(momentum_sgd(model.parameters()))
    train(model, hvd.DistributedOptimizer(driver, process_set=sets[hvd.rank() > 0]))


def wrap_in_other_ways():
    for options in [{"shard": True}, {"op": hvd.Adasum if hvd.size() in (2, 4) else hvd.Sum}]:
        model = broadcast_network()
        train(model, hvd.DistributedOptimizer(momentum_sgd(model.parameters()), **options))


@on_ranks
def test_programs_that_are_right_get_no_warning():
    for program in [
        average_gradients_by_hand,
        average_weights_after_each_step,
        broadcast_after_each_step,
        train_a_head_that_was_not_broadcast,
        train_alone_before_the_second_broadcast,
        drive_a_plain_optimizer_within_a_process_set,
        wrap_in_other_ways,
    ]:
        with warnings_given() as texts:
            program()
        assert not texts, program.__name__


@pytest.mark.parametrize("environment", [{"HVDCPP_CHECK_REPLICAS": "off"}], ids=["off"])
@on_ranks
def test_the_check_can_be_turned_off():
    model = broadcast_network()
    with warnings_given() as texts:
        train(model, momentum_sgd(model.parameters()), after_step=hvd.barrier)
    assert not texts


@on_ranks
def test_the_check_keeps_no_model_alive():
    model = broadcast_network()
    average = lambda: hvd.grouped_allreduce_([p.grad for p in model.parameters()])  # noqa: E731
    train(model, momentum_sgd(model.parameters()), before_step=average)
    memory = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.untyped_storage())
    model = None
    gc.collect()
    assert memory.expired()


def whole_programs(folder):
    def job(name, program):
        hvd.init()
        hvd.barrier()
        print(f"rank {hvd.rank()} runs {name}", file=sys.stderr, flush=True)
        with warnings_given() as texts:
            program()
        assert not texts
        hvd.shutdown()

    def beside_ddp():
        store = (folder / "store").as_uri()
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            torch.distributed.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
        model = nn.parallel.DistributedDataParallel(broadcast_network())
        train(model, momentum_sgd(model.parameters()))
        torch.distributed.destroy_process_group()

    def one_rank_trains():
        model = broadcast_network()
        if hvd.rank() == 0:
            train(model, momentum_sgd(model.parameters()), steps=20)
        hvd.join()
        assert_runtime_works()

    def one_step():
        model = broadcast_network()
        train(model, momentum_sgd(model.parameters()), steps=1)

    for program in (broadcast_network, beside_ddp, one_rank_trains, one_step):
        job(program.__name__, program)


@pytest.mark.slow
@pytest.mark.skipif(KIND != "cpu", reason="it starts a job of its own, on the CPU")
def test_the_end_of_a_job_warns_of_a_single_step_and_of_no_right_program(tmp_path):
    finished = run_script(hvdrun(2), whole_programs, tmp_path)
    assert finished.exit_code == 0
    for rank in range(2):
        lines = [line for line in finished.output.splitlines() if line.startswith(f"[{rank}]")]
        assert WARNING not in "".join(lines[: lines.index(f"[{rank}] rank {rank} runs one_step")])
    assert WARNING in finished.output
