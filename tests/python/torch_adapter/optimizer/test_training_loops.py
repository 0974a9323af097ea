"""Loops written for one process, in which all ranks make the same calls."""

import copy
import random
import time
import warnings

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.devices import DEVICE
from support.job import on_ranks
from support.tensors import all_ranks, digest, mine, noises
from support.training import (
    FEATURES,
    Run,
    batch_loss,
    gradients,
    matches_one_process,
    momentum_sgd,
    network,
    with_average_and_sum,
    with_both_bucket_sizes,
)

pytestmark = pytest.mark.every_backend


@with_average_and_sum
@matches_one_process
def test_the_textbook_loop(run, op):
    model = network()
    run.broadcast(model)
    run.train(model, run.sgd(model, op=op))
    return model.state_dict()


@matches_one_process
def test_gradients_are_averaged_when_backward_returns(run):
    model, seen = network(), []
    optimizer = run.sgd(model)
    for step in range(4):
        run.backward(model, step)
        seen.append(gradients(model))
        optimizer.step()
        model.zero_grad()
    return seen


@matches_one_process
def test_a_model_of_several_mebibytes(run):
    model = nn.Sequential(nn.Linear(FEATURES, 700), nn.Linear(700, 701), nn.Tanh(), nn.Linear(701, FEATURES))
    run.train(model, run.wrap(torch.optim.SGD(model.parameters(), lr=0.001), model), range(3))
    return model.state_dict()


@matches_one_process
def test_every_dense_optimizer_of_torch(run):
    weights = {}
    for kind in torch.optim.Optimizer.__subclasses__():
        if kind.__module__.startswith("torch.optim") and kind not in (
            torch.optim.LBFGS,
            torch.optim.SparseAdam,
        ):
            # Only matrices, which some optimizers insist on.
            model = nn.Sequential(*(nn.Linear(FEATURES, FEATURES, bias=False) for _ in range(2))).double()
            optimizer = run.wrap(kind(model.parameters(), lr=0.01), model)
            run.train(lambda inputs, model=model: model(inputs.double()), optimizer, range(3))
            weights[kind.__name__] = model.state_dict()
    return weights


@with_average_and_sum
@matches_one_process
def test_clipping_needs_no_special_call(run, op):
    model, norms = network(), []
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        optimizer.zero_grad()
        run.backward(model, step)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
    return model.state_dict(), norms


@with_average_and_sum
@pytest.mark.parametrize("skips", [True, False], ids=["skip_synchronize", "plain-step"])
@matches_one_process
def test_clipping_after_synchronize_reduces_once_without_a_warning(run, op, skips):
    model = network()
    optimizer = run.sgd(model, op=op)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for step in range(4):
            optimizer.zero_grad()
            run.backward(model, step)
            run.synchronize(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            if skips and run.distributed:
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@matches_one_process
def test_an_overflow_on_one_rank_makes_grad_scaler_skip_on_all(run, fused):
    model, scales = network(), []
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1, fused=fused), model)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024.0, growth_interval=2)
    for step in range(6):
        optimizer.zero_grad()
        blow_up = {(1, 0): 1e38, (0, 3): 1e38}
        losses = [batch_loss(model, rank, step) * blow_up.get((rank, step), 1) for rank in run.ranks]
        scaler.scale(run.combine(losses)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [512, 512, 1024, 512, 512, 1024]
    return model.state_dict()


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.item], ids=["tensor", "float"])
@matches_one_process
def test_step_runs_a_closure_and_returns_the_average_loss(run, convert):
    model, losses = network(), []
    optimizer = run.sgd(model)

    def closure():
        optimizer.zero_grad()
        loss = run.loss(model, len(losses))
        loss.backward()
        return convert(loss.detach())

    for _ in range(4):
        losses.append(optimizer.step(closure))
    return model.state_dict(), losses


@matches_one_process
def test_a_closure_may_return_nothing(run):
    model = network()
    optimizer = run.sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        assert optimizer.step(closure=lambda step=step: run.backward(model, step)) is None
    return model.state_dict()


@matches_one_process
def test_a_line_search_branches_alike_on_all_ranks(run):
    model, losses = network().double(), []
    optimizer = run.wrap(
        torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"), model
    )

    def closure():
        optimizer.zero_grad()
        loss = run.loss(lambda inputs: model(inputs.double()), len(losses))
        loss.backward()
        return loss

    for _ in range(3):
        losses.append(optimizer.step(closure).detach())
    return model.state_dict(), losses


@pytest.mark.parametrize("made", ["before the wrap", "after the wrap"])
@matches_one_process
def test_a_scheduler_works_without_a_warning(run, made):
    model = network()
    optimizer = momentum_sgd(model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if made == "before the wrap":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer = run.wrap(optimizer, model)
        if made == "after the wrap":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            optimizer.zero_grad()
            # Rank 0 gets its gradients in step(), which shows whether the scheduler bypasses it.
            run.backward(model, step, only=all_ranks()[1:])
            optimizer.step()
            scheduler.step()
    return model.state_dict(), optimizer.param_groups[0]["lr"]


@with_average_and_sum
@matches_one_process
def test_gradients_assigned_by_hand_are_reduced_by_step(run, op):
    model = network()
    optimizer = run.sgd(model, op=op)
    for step in range(4):
        slopes = torch.autograd.grad(run.loss(model, step), list(model.parameters()))
        for parameter, slope in zip(model.parameters(), slopes):
            if step % 2:
                parameter.grad.copy_(slope)
            else:
                parameter.grad = slope
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_a_new_adam_takes_the_options_of_the_root(run):
    model = network()
    rate = 0.02 if 0 in run.ranks else 0.9
    optimizer = run.wrap(torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.2), model)
    run.broadcast(model, optimizer)
    run.train(model, optimizer)
    return model.state_dict(), optimizer.state_dict()["state"]


@matches_one_process
def test_resuming_from_a_checkpoint_that_only_the_root_loads(run):
    earlier_model, model = network(), network()
    earlier_optimizer = torch.optim.Adam(earlier_model.parameters(), lr=0.03)
    Run(distributed=False, ranks=all_ranks()).train(earlier_model, earlier_optimizer, range(2))

    optimizer = run.wrap(torch.optim.Adam(model.parameters()), model)
    if 0 in run.ranks:
        model.load_state_dict(earlier_model.state_dict())
        optimizer.load_state_dict(earlier_optimizer.state_dict())
    run.broadcast(model, optimizer)
    run.train(model, optimizer, range(2, 5))
    return model.state_dict(), optimizer.state_dict()["state"]


@matches_one_process
def test_a_copy_of_the_model_is_not_distributed(run):
    model = network()
    optimizer = run.sgd(model)
    for step in range(3):
        run.train(model, optimizer, [step])
        if 0 in run.ranks:
            batch_loss(copy.deepcopy(model), 0, 9).backward()
    return model.state_dict()


@matches_one_process
def test_metrics_are_reduced_while_backward_runs(run):
    model, metrics = network(), []
    optimizer = run.sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        loss = run.loss(model, step)
        handle = hvd.allreduce_async(loss.detach()) if run.distributed else None
        loss.backward()
        optimizer.step()
        metrics.append(hvd.synchronize(handle) if run.distributed else loss.detach())
    return model.state_dict(), metrics


@with_both_bucket_sizes
@on_ranks
def test_timing_and_other_requests_do_not_change_the_bits():
    def train(disturb):
        torch.manual_seed(0)
        model, run = nn.Sequential(network(90), network(300)), Run(distributed=True, ranks=[hvd.rank()])
        optimizer = run.sgd(model)
        for parameter in model.parameters():
            parameter.register_hook(disturb)
        run.train(model, optimizer)
        return digest(model.parameters())

    delays, handles = random.Random(hvd.rank()), []

    def delay_and_submit(_gradient):
        time.sleep(delays.random() / 500)
        handles.append(hvd.allreduce_async(mine(noises([501]))))

    assert train(delay_and_submit) == train(lambda _gradient: None)
    for handle in handles:
        hvd.synchronize(handle)
