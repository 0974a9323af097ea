"""Loops in which ranks use different parameters, or run different numbers of passes or steps."""

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_runtime_works
from support.training import (
    Run,
    gradients,
    matches_one_process,
    network,
    with_average_and_sum,
    with_both_bucket_sizes,
)

pytestmark = pytest.mark.every_backend


@with_average_and_sum
@matches_one_process
def test_one_rank_in_turn_skips_a_layer(run, op):
    model, seen = nn.Sequential(network(), network()), []
    optimizer = run.sgd(model, op=op)
    for step in range(5):
        optimizer.zero_grad()
        run.backward_each(lambda rank, s=step: model[s % 2] if rank == s % hvd.size() else model, step)
        seen.append(gradients(model))
        optimizer.step()
    return model.state_dict(), seen


@with_average_and_sum
@matches_one_process
def test_each_rank_accumulates_on_experts_of_its_own(run, op):
    experts = nn.ModuleList(network() for _ in range(hvd.size() + 1))
    optimizer = run.sgd(experts, op=op)
    for step in range(3):
        optimizer.zero_grad()
        run.backward_each(lambda rank: experts[rank], 2 * step)
        run.backward_each(lambda rank: experts[rank + 1], 2 * step + 1)
        optimizer.step()
    return experts.state_dict()


@matches_one_process
def test_ranks_run_their_layers_in_opposite_orders(run):
    model = nn.Sequential(network(), network(), network())
    optimizer = run.sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        run.backward_each(lambda rank: model[::-1] if rank % 2 else model, step)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("set_to_none", [True, False])
@matches_one_process
def test_ranks_with_an_empty_batch_only_call_step(run, op, set_to_none):
    model, everyone = network(), all_ranks()
    optimizer = run.sgd(model, op=op)
    for step, active in enumerate([everyone[1:], everyone, [0], [], everyone[-1:], everyone]):
        optimizer.zero_grad(set_to_none=set_to_none)
        run.backward(model, step, only=active)
        optimizer.step()
    return model.state_dict(), gradients(model)


@with_average_and_sum
@pytest.mark.parametrize("declared", [1, 2])
@matches_one_process
def test_lower_ranks_run_fewer_passes(run, op, declared):
    model = network()
    optimizer = run.sgd(model, op=op, backward_passes_per_step=declared)
    for step in range(3):
        optimizer.zero_grad()
        for index in all_ranks():
            run.backward(model, 10 * step + index, only=all_ranks()[index:])
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_a_rank_without_backward_may_clip_after_synchronize(run):
    model = network()
    optimizer = run.sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        run.backward(model, step, only=all_ranks()[1:])
        run.synchronize(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model.state_dict()


def after_two_steps():
    model, run = network(), Run(distributed=True, ranks=[hvd.rank()])
    optimizer = run.sgd(model)
    run.train(model, optimizer, range(2))
    optimizer.zero_grad()
    return run, model, optimizer


@with_both_bucket_sizes
@on_ranks
def test_a_rank_without_backward_is_an_error_when_the_others_clip():
    run, model, optimizer = after_two_steps()
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    if hvd.rank() != 0:
        run.backward(model, 2)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(hvd.HorovodInternalError, match="clip") as raised:
        optimizer.step()
    assert "rank 0" in str(raised.value)
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=0)
    assert_runtime_works()


@with_both_bucket_sizes
@on_ranks
def test_a_rank_without_backward_is_an_error_when_the_others_skip_the_step():
    run, model, optimizer = after_two_steps()

    def go_on():
        if hvd.rank() != 0:
            run.backward(model, 2)
            optimizer.zero_grad()
            run.backward(model, 3)
        optimizer.step()

    with pytest.raises(hvd.HorovodInternalError, match="skip"):
        go_on()


@with_average_and_sum
@pytest.mark.parametrize("batches_of_rank_0", [0, 2])
@matches_one_process
def test_ranks_join_when_their_data_ends(run, op, batches_of_rank_0):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step, active in run.uneven_steps(lambda rank: batches_of_rank_0 + 2 * rank):
        optimizer.zero_grad()
        run.backward(model, step, only=active)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    run.join(model)
    return model.state_dict()


@matches_one_process
def test_another_rank_has_the_most_data_in_each_epoch(run):
    model = network()
    optimizer = run.sgd(model)
    for epoch in range(3):
        for step, active in run.uneven_steps(lambda rank, epoch=epoch: 1 + (rank + epoch) % hvd.size()):
            optimizer.zero_grad()
            run.backward(model, 10 * epoch + step, only=active)
            optimizer.step()
        run.join(model, optimizer)
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("declared", [1, 2])
@matches_one_process
def test_accumulation_goes_on_while_a_rank_has_joined(run, op, declared):
    model = network()
    optimizer = run.sgd(model, op=op, backward_passes_per_step=declared)
    for step, active in run.uneven_steps(lambda rank: 1 + rank):
        optimizer.zero_grad()
        run.backward(model, 2 * step, only=active)
        run.backward(model, 2 * step + 1, only=active)
        optimizer.step()
    run.join(model)
    return model.state_dict()


@matches_one_process
def test_a_joined_rank_does_not_make_a_parameter_count_as_used(run):
    heads = nn.ModuleList([network(), network()])
    optimizer = run.sgd(heads)
    for step, active in run.uneven_steps(lambda rank: 1 + 2 * rank):
        optimizer.zero_grad()
        run.backward(heads[step % 2], step, only=active)
        optimizer.step()
    run.join(heads)
    return heads.state_dict()
