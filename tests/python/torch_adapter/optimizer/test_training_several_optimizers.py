import gc

import pytest
from torch import nn
from torch.nn.functional import softplus

import hvdcpp.torch as hvd
from support.tensors import all_ranks
from support.training import (
    batch,
    gradients,
    matches_one_process,
    momentum_sgd,
    network,
    with_average_and_sum,
)


def two_halves(run, **options):
    """The halves have equal parameter names, so only the optimizer tells their requests apart."""
    model = nn.Sequential(network(), network())
    return model, [run.sgd(half, **options) for half in model]


def step_and_zero(optimizers):
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


@with_average_and_sum
@matches_one_process
def test_a_gan_drops_the_gradients_that_the_generator_leaves_in_the_critic(run, op):
    model, (generator_optimizer, critic_optimizer) = two_halves(run, op=op)
    generator, critic = model
    for step in range(4):
        batches = [batch(rank, step) for rank in run.ranks]
        fakes = [generator(noise) for noise, _real in batches]

        critic_optimizer.zero_grad()
        run.combine(softplus(-critic(real)).mean() for _noise, real in batches).backward()
        run.combine(softplus(critic(fake.detach())).mean() for fake in fakes).backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        run.combine(softplus(-critic(fake)).mean() for fake in fakes).backward()
        generator_optimizer.step()
    return model.state_dict()


@matches_one_process
def test_two_models_take_turns_at_being_frozen(run):
    model, optimizers = two_halves(run)
    for step in range(6):
        model[step % 2].requires_grad_(True)
        model[1 - step % 2].requires_grad_(False)
        for optimizer in optimizers:
            optimizer.zero_grad()
        run.backward(model, step)
        optimizers[step % 2].step()
    return model.state_dict(), gradients(model)


@matches_one_process
def test_one_backward_serves_both_in_an_order_that_depends_on_the_rank(run):
    (model, optimizers), seen = two_halves(run), []
    for step in range(4):
        run.backward_each(lambda rank: model[::-1] if rank % 2 else model, step)
        seen.append(gradients(model))
        step_and_zero(optimizers)
    return model.state_dict(), seen


@pytest.mark.parametrize("half", [0, 1])
@matches_one_process
def test_a_rank_uses_only_one_of_them(run, half):
    model, optimizers = two_halves(run)
    for step in range(4):
        run.backward_each(lambda rank, step=step: model[half] if rank == step % hvd.size() else model, step)
        step_and_zero(optimizers)
    return model.state_dict()


@matches_one_process
def test_no_rank_uses_both(run):
    model, optimizers = two_halves(run)
    for step in range(4):
        run.backward_each(lambda rank, step=step: model[(rank + step) % 2], step)
        step_and_zero(optimizers)
    return model.state_dict()


@matches_one_process
def test_a_rank_runs_no_backward_at_all(run):
    model, optimizers = two_halves(run)
    for step in range(4):
        run.backward(model, step, only=[rank for rank in all_ranks() if rank != step % hvd.size()])
        step_and_zero(optimizers)
    return model.state_dict()


@matches_one_process
def test_a_joined_rank_serves_both(run):
    model, optimizers = two_halves(run)
    for step, active in run.uneven_steps(lambda rank: 1 + 2 * rank):
        run.backward(model, step, only=active)
        step_and_zero(optimizers)
    run.join(model)
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_both_hold_the_same_parameters(run, op):
    model = nn.Sequential(network(), network(), network())
    optimizers = [run.wrap(momentum_sgd(part.parameters()), model, op=op) for part in (model[:2], model[1:])]
    for step in range(4):
        run.backward(model, step)
        step_and_zero(optimizers)
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("old_one", ["kept", "dropped", "dropped on rank 0"])
@matches_one_process
def test_a_new_optimizer_is_wrapped_around_the_same_model(run, op, old_one):
    model, kept = network(), []
    for phase in range(3):
        optimizer = run.sgd(model, op=op)
        if old_one == "kept" or (old_one == "dropped on rank 0" and hvd.rank() != 0):
            kept.append(optimizer)
        # When the collector runs differs by rank in any real job.
        gc.collect()
        run.train(model, optimizer, range(3 * phase, 3 * phase + 3))
    return model.state_dict()
