"""Loops that reach into their gradients, or into the optimizer's life."""

import gc
import time

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.training import (
    FEATURES,
    batch_loss,
    matches_one_process,
    momentum_sgd,
    network,
    with_average_and_sum,
    with_both_bucket_sizes,
)


@matches_one_process
def test_a_gradient_replaced_after_backward_is_reduced(run):
    model = network()
    optimizer = run.sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        run.backward(model, step)
        (model[0].bias.grad,) = torch.autograd.grad(run.loss(model, step + 10), model[0].bias)
        model[2].bias.grad = model[2].bias.grad.clamp(-0.1, 0.1)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_gradients_stay_in_the_users_flat_buffer(run, op):
    model = network()
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes)):
        parameter.grad = part.view_as(parameter)
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        flat.zero_()
        run.backward(model, step)
        optimizer.step()
    return model.state_dict(), flat


@matches_one_process
def test_gradients_that_share_memory_on_one_rank_only(run):
    model = nn.ParameterList(torch.zeros(FEATURES) for _ in range(3))
    optimizer = run.sgd(model)

    def loss_of(rank):
        if rank == 0:
            return (model[1][None] + model[2][None]).sin().sum() + model[0].sum()
        return sum((index + 2) * parameter.sin().sum() for index, parameter in enumerate(model))

    for _ in range(3):
        optimizer.zero_grad()
        run.combine(map(loss_of, run.ranks)).backward()
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_a_later_hook_edits_the_local_gradient(run):
    model = network()
    optimizer = run.sgd(model)

    def weigh(parameter):
        time.sleep(0.03 if run.ranks == [1] else 0)
        parameter.grad.mul_(0.5)

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(weigh)
    run.train(model, optimizer, range(3))
    return model.state_dict()


@matches_one_process
def test_passes_left_over_from_an_epoch_do_not_shift_the_clipping(run):
    model = network()
    optimizer = run.sgd(model, backward_passes_per_step=2)
    for _epoch in range(3):
        for index in range(3):
            run.backward(model, index)
            if index % 2 == 1:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


class CallsBackwardItself(torch.optim.SGD):
    def step(self, closure):
        closure().backward()
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad, alpha=0.1)
        self.zero_grad()


@matches_one_process
def test_an_optimizer_may_call_backward_on_its_closures_loss(run):
    model = network()
    optimizer = run.wrap(CallsBackwardItself(model.parameters(), lr=1), model)
    for step in range(3):
        optimizer.step(lambda step=step: run.loss(model, step))
    return model.state_dict()


@matches_one_process
def test_ranks_may_collect_an_old_optimizer_at_different_times(run):
    model = network()
    old = [run.sgd(model)]
    run.train(model, old[0], range(2))
    optimizer = run.wrap(momentum_sgd(model[0].parameters()), model)
    for step in range(5):
        if step - 1 in run.ranks:
            old.clear()
            gc.collect()
        run.train(model, optimizer, [step])
    return model.state_dict()


@with_both_bucket_sizes
@on_ranks
def test_clipping_for_a_later_optimizer_is_an_error_if_a_rank_ran_no_backward():
    model = network()
    first, _second = (hvd.DistributedOptimizer(momentum_sgd(model[i].parameters())) for i in (0, 2))
    if hvd.rank() != 0:
        batch_loss(model, hvd.rank(), 0).backward()
        nn.utils.clip_grad_norm_(model[2].parameters(), 0.01)
    with pytest.raises(hvd.HorovodInternalError, match="clipping"):
        first.step()


@on_ranks
def test_gradients_that_are_views_of_the_same_elements_are_each_summed_once():
    weights = [torch.zeros(100_000, requires_grad=True) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), op=hvd.Sum)
    shared = torch.ones(100_000)
    for weight in weights:
        weight.grad = shared[:]
    optimizer.step()
    assert [weight.unique().tolist() for weight in weights] == [[-hvd.size()]] * 2
