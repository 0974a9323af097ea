"""Parameters that change after the wrap. The loops clip, which is wrong on a local gradient."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.torch._optimizer.registration import Registration
from support.job import on_ranks
from support.tensors import all_ranks
from support.training import (
    FEATURES,
    batch_loss,
    matches_one_process,
    network,
    with_average_and_sum,
    with_both_bucket_sizes,
)


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def clipped_step(run, model, optimizer, step, forward=None):
    """It does not call the optimizer before backward(), so nothing but the pass shows a change."""
    model.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        run.backward(forward or model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()


@with_average_and_sum
@pytest.mark.parametrize("replaced", ["all", "one", "all, with equal values"])
@matches_one_process
def test_parameters_are_replaced_in_their_group(run, op, replaced):
    model = network()
    optimizer = run.wrap(plain_sgd(model.parameters()), model, op=op)
    for step in range(4):
        if step % 2:
            if replaced == "one":
                model[2].bias = nn.Parameter(model[2].bias.detach() * 2)
            else:
                model = network(hidden=8 + step) if replaced == "all" else copy.deepcopy(model)
            optimizer.param_groups[0]["params"][:] = model.parameters()
        clipped_step(run, model, optimizer, step)
    return model.state_dict()


@pytest.mark.parametrize("first_pass", ["is local", "came before", "reaches the old ones"])
@matches_one_process
def test_replacements_that_look_like_master_copies_are_summed(run, first_pass):
    old, new = network(), network()
    optimizer = run.wrap(plain_sgd(old.parameters()), old, op=hvd.Sum)
    if first_pass == "came before":
        run.backward(old, 0)
        for before, after in zip(old.parameters(), new.parameters()):
            after.grad = before.grad
    optimizer.param_groups[0]["params"] = list(new.parameters())
    if first_pass == "is local":
        with run.no_sync(optimizer):
            run.backward(new, 0)
    elif first_pass == "reaches the old ones":
        run.backward(old, 0)
    optimizer.step()
    for step in (1, 2):
        clipped_step(run, new, optimizer, step)
    return new.state_dict()


@pytest.mark.parametrize("shard", [False, True])
@on_ranks
def test_replaced_parameters_are_freed(shard):
    weight = nn.Parameter(torch.ones(3))
    optimizer = hvd.DistributedOptimizer(plain_sgd([weight]), shard=shard)
    weight.sum().backward()
    optimizer.step()
    old = weakref.ref(weight)
    weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(3))
    weight.sum().backward()
    optimizer.step()
    gc.collect()
    assert old() is None


@pytest.mark.filterwarnings("ignore:Lazy modules")
@matches_one_process
def test_lazy_parameters(run):
    model = nn.Sequential(nn.LazyLinear(7), nn.Tanh(), nn.LazyLinear(FEATURES))
    optimizer = run.wrap(plain_sgd(model.parameters()), model)
    for step in range(2):
        clipped_step(run, model, optimizer, step)
    return model.state_dict()


@pytest.mark.parametrize("who", ["all ranks", "rank 0"])
@matches_one_process
def test_parameters_are_swapped(run, who):
    model = network()
    optimizer = run.wrap(plain_sgd(model.parameters()), model)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for step in range(3):
            clipped_step(run, model, optimizer, step)
            if who == "all ranks" or 0 in run.ranks:
                model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("is_flat", [False, True])
@matches_one_process
def test_the_groups_get_master_copies(run, op, is_flat):
    model = network()
    optimizer = run.wrap(plain_sgd(model.parameters()), model, op=op)
    parts = [list(model.parameters())] if is_flat else [[parameter] for parameter in model.parameters()]
    for step in range(5):
        if step in (0, 3):
            masters = [nn.Parameter(nn.utils.parameters_to_vector(part).detach()) for part in parts]
            optimizer.param_groups[0]["params"] = masters
        model.zero_grad()
        run.backward(model, step)
        for master, part in zip(masters, parts):
            master.grad = nn.utils.parameters_to_vector(parameter.grad for parameter in part)
        nn.utils.clip_grad_norm_(masters, 0.05)
        optimizer.step()
        for master, part in zip(masters, parts):
            nn.utils.vector_to_parameters(master.detach().clone(), part)
    return model.state_dict()


@matches_one_process
def test_a_rank_without_backward_follows_a_change_in_a_later_optimizer(run):
    model = nn.Sequential(network(), network())
    optimizers = [run.wrap(plain_sgd(half.parameters()), half) for half in model]
    for step in range(4):
        if step % 2:
            model[1] = copy.deepcopy(model[1])
            optimizers[1].param_groups[0]["params"] = list(model[1].parameters())
        model.zero_grad()
        run.backward(model, step, only=all_ranks()[1:])
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


@on_ranks
def test_a_pass_on_one_rank_does_not_wait_for_the_others_after_a_change():
    optimizer = hvd.DistributedOptimizer(plain_sgd(network().parameters()))
    model = network()
    optimizer.param_groups[0]["params"] = list(model.parameters())
    if hvd.rank() == 0:
        batch_loss(network(), 0, 0).backward()
        with optimizer.no_sync():
            batch_loss(model, 0, 0).backward()
        optimizer.zero_grad()
    hvd.barrier()
    (model[2].bias.sum() * 2 * hvd.rank()).backward()
    assert model[2].bias.grad.tolist() == [hvd.size() - 1] * FEATURES


@on_ranks
def test_many_added_groups_are_connected_together():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(300)]
    optimizer = hvd.DistributedOptimizer(plain_sgd(weights[:1]))
    with mock.patch.object(
        Registration, "connect", autospec=True, side_effect=Registration.connect
    ) as connect:
        for weight in weights[1:]:
            optimizer.add_param_group({"params": [weight]})
        (weights[-1] * 2 * hvd.rank()).sum().backward()
    assert weights[-1].grad.item() == hvd.size() - 1
    assert connect.call_count == 32


@pytest.mark.parametrize("others", ["same optimizer", "another optimizer", "not wrapped"])
@on_ranks
def test_gradients_that_overlap_in_part(others):
    first, second = ([nn.Parameter(torch.zeros(n)) for n in sizes] for sizes in ((1, 49_999), (3, 49_997)))
    groups = {
        "same optimizer": [first + second],
        "another optimizer": [first, second],
        "not wrapped": [first],
    }
    _optimizers = [hvd.DistributedOptimizer(plain_sgd(group), op=hvd.Sum) for group in groups[others]]
    own = hvd.rank() + 1
    ((torch.cat(first) + torch.cat(second)) * torch.full((50_000,), float(own))).sum().backward()
    total = sum(all_ranks()) + hvd.size()
    expected = [[total]] * 2 + [[own if others == "not wrapped" else total]] * 2
    assert [weight.grad.unique().tolist() for weight in first + second] == expected


@pytest.mark.parametrize("optimizers", [1, 2])
@with_both_bucket_sizes
@on_ranks
def test_one_tensor_that_is_assigned_as_two_gradients_is_summed_once(optimizers):
    weights = [nn.Parameter(torch.zeros(50_000)) for _ in range(2)]
    groups = [weights[first::optimizers] for first in range(optimizers)]
    wrapped = [hvd.DistributedOptimizer(plain_sgd(group), op=hvd.Sum) for group in groups]
    for _ in range(2):
        loss = ((weights[0] + weights[1]) * torch.full((50_000,), hvd.rank() + 1.0)).sum()
        weights[0].grad, weights[1].grad = torch.autograd.grad(loss, weights)
        assert weights[0].grad is weights[1].grad
        for optimizer in wrapped:
            optimizer.step()
        assert [weight.grad.unique().tolist() for weight in weights] == [[sum(all_ranks()) + hvd.size()]] * 2


@with_average_and_sum
@matches_one_process
def test_a_master_copy_keeps_sharing_the_gradient_of_its_original(run, op):
    model = network()
    optimizer = run.wrap(plain_sgd(model.parameters()), model, op=op)
    masters = optimizer.param_groups[0]["params"] = [nn.Parameter(p.detach()) for p in model.parameters()]
    for step in range(3):
        model.zero_grad(set_to_none=False)
        run.backward(model, step)
        if step == 0:
            for master, original in zip(masters, model.parameters()):
                master.grad = original.grad
        optimizer.step()
    return model.state_dict()
