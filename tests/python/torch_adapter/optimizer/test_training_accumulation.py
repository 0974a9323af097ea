"""Several backward passes for one step."""

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks
from support.training import (
    gradients,
    matches_one_process,
    network,
    with_average_and_sum,
    with_both_bucket_sizes,
)


@with_average_and_sum
@matches_one_process
def test_an_epoch_ends_on_a_short_window(run, op):
    model = network()
    optimizer = run.sgd(model, op=op, backward_passes_per_step=3)
    for window in [range(3), range(3, 5), range(5, 8), range(8, 9), range(9, 12)]:
        for index in window:
            run.backward(model, index)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@matches_one_process
def test_clipping_after_the_last_pass_of_a_window(run):
    model = network()
    optimizer = run.sgd(model, backward_passes_per_step=2)
    for step in range(3):
        optimizer.zero_grad()
        for index in (2 * step, 2 * step + 1):
            run.backward(model, index)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_synchronize_completes_a_short_window_for_clipping(run, op):
    model = network()
    optimizer = run.sgd(model, op=op, backward_passes_per_step=4)
    for step in range(3):
        optimizer.zero_grad()
        run.backward(model, step)
        run.synchronize(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("declared", [1, 2])
@matches_one_process
def test_more_passes_than_were_declared(run, op, declared):
    model = network()
    optimizer = run.sgd(model, op=op, backward_passes_per_step=declared)
    for step in range(3):
        optimizer.zero_grad()
        for index in range(3 * step, 3 * step + 3):
            run.backward(model, index)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_passes_of_one_step_use_different_parameters(run, op):
    model, seen = nn.Sequential(network(), network()), []
    optimizer = run.sgd(model, op=op)
    for step in range(2):
        optimizer.zero_grad()
        for index, forward in enumerate([model[0], model[1], model, model[0]]):
            run.backward(forward, 4 * step + index)
            seen.append(gradients(model))
        optimizer.step()
    return model.state_dict(), seen


@with_average_and_sum
@matches_one_process
def test_gradients_that_are_never_zeroed_keep_growing(run, op):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        run.backward(model, step)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("set_to_none", [True, False])
@matches_one_process
def test_zero_grad_between_passes_drops_the_earlier_ones(run, op, set_to_none):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        run.backward(model, 2 * step)
        (optimizer if step % 2 else model).zero_grad(set_to_none=set_to_none)
        run.backward(model, 2 * step + 1)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_clipping_between_passes(run, op):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step in range(3):
        optimizer.zero_grad()
        for index in (2 * step, 2 * step + 1):
            run.backward(model, index)
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_ranks_accumulate_different_numbers_of_batches_in_no_sync(run, op):
    model = nn.Sequential(network(), network())
    optimizer = run.sgd(model, op=op)
    for step in range(3):
        optimizer.zero_grad()
        with run.no_sync(optimizer):
            for extra in all_ranks():
                run.backward(model, 10 * step + extra, only=all_ranks()[extra:])
        # The first network is used inside no_sync() alone, and must be reduced all the same.
        run.backward(model[1], 10 * step + 9)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_step_reduces_what_no_sync_left_local(run, op):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        optimizer.zero_grad()
        if step % 2:
            run.backward(model, 10 + step)
        with run.no_sync(optimizer):
            run.backward(model, step)
        optimizer.step()
    return model.state_dict()


class Probe:
    """Each pass adds `2 * rank` to the gradient, so its value tells whether it has been averaged."""

    def __init__(self, **options):
        self.weights = [torch.zeros(20, requires_grad=True) for _ in range(3)]
        self.optimizer = hvd.DistributedOptimizer(torch.optim.SGD(self.weights, lr=1.0), **options)
        self.local, self.average = 2 * hvd.rank(), hvd.size() - 1

    def backward(self):
        (torch.cat(self.weights).sum() * self.local).backward()
        (value,) = torch.cat([weight.grad for weight in self.weights]).unique().tolist()
        return value

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


@with_both_bucket_sizes
@on_ranks
def test_gradients_stay_local_until_the_last_declared_pass():
    probe = Probe(backward_passes_per_step=3)
    for _ in range(3):
        assert [probe.backward() for _ in range(3)] == [probe.local, 2 * probe.local, 3 * probe.average]
        probe.step()


@with_both_bucket_sizes
@on_ranks
def test_gradients_stay_local_inside_no_sync():
    probe = Probe()
    for _ in range(3):
        with probe.optimizer.no_sync():
            with probe.optimizer.no_sync():
                assert probe.backward() == probe.local
            assert probe.backward() == 2 * probe.local
        assert probe.backward() == 3 * probe.average
        probe.step()


@on_ranks
def test_an_exception_ends_no_sync():
    probe = Probe()
    with pytest.raises(KeyError), probe.optimizer.no_sync():
        raise KeyError
    assert probe.backward() == probe.average


@on_ranks
def test_setting_the_number_of_passes_restarts_their_count():
    probe = Probe(backward_passes_per_step=3)
    assert probe.backward() == probe.local
    probe.optimizer.set_backward_passes_per_step(2)
    assert probe.optimizer.backward_passes_per_step == 2
    assert [probe.backward(), probe.backward()] == [2 * probe.local, 3 * probe.average]


@on_ranks
def test_loading_a_state_dict_restarts_the_count_of_passes():
    probe = Probe(backward_passes_per_step=2)
    assert probe.backward() == probe.local
    probe.optimizer.load_state_dict(probe.optimizer.state_dict())
    assert [probe.backward(), probe.backward()] == [2 * probe.local, 3 * probe.average]
