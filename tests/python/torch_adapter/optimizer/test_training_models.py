"""Models and graphs that are more than a chain of float32 layers, each used once."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import assert_runtime_works
from support.training import (
    FEATURES,
    batch,
    batch_loss,
    compare_with_one_process,
    gradients,
    matches_one_process,
    momentum_sgd,
    network,
    with_average_and_sum,
)

pytestmark = pytest.mark.every_backend


@matches_one_process
def test_tied_weights(run):
    model = nn.Sequential(network(), network())
    model[1][0].weight = model[0][0].weight
    run.broadcast(model)
    run.train(model, run.sgd(model))
    return model.state_dict()


@pytest.mark.parametrize("holders", ["all ranks", "rank 0"])
@matches_one_process
def test_channels_last_weights_keep_their_format(run, holders):
    model = nn.Sequential(nn.Conv2d(FEATURES, FEATURES, 2), nn.Flatten())
    if holders == "all ranks" or 0 in run.ranks:
        model.to(memory_format=torch.channels_last)
    strides, pattern = model[0].weight.stride(), torch.tensor([[1.0, -0.5], [0.25, 2.0]])
    run.broadcast(model)
    run.train(lambda inputs: model(inputs[:, :, None, None] * pattern), run.sgd(model))
    assert model[0].weight.stride() == model[0].weight.grad.stride() == strides
    return model.state_dict()


@matches_one_process
def test_parameters_of_every_floating_dtype_and_odd_shapes(run):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    model = nn.ParameterList(torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ([], [0], [21]))
    optimizer = run.sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        total = sum(parameter.sum().to(torch.complex128).real for parameter in model)
        # The mean of these slopes is a small whole number, which 16 bits hold exactly.
        run.combine(total * hvd.size() * (rank + 1) for rank in run.ranks).backward()
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@pytest.mark.parametrize("set_to_none", [True, False])
@matches_one_process
def test_a_head_that_no_rank_uses_keeps_its_gradient(run, op, set_to_none):
    heads, seen = nn.ModuleList([network(), network(), network()]), []
    optimizer = run.sgd(heads, op=op)
    for step, head in enumerate([0, 1, 0, 0, 1]):
        optimizer.zero_grad(set_to_none=set_to_none)
        run.backward(heads[head], step)
        optimizer.step()
        seen.append(gradients(heads))
    return heads.state_dict(), seen


@with_average_and_sum
@matches_one_process
def test_an_unused_parameter_keeps_a_stale_gradient(run, op):
    heads = nn.ModuleList([network(), network()])
    optimizer = run.sgd(heads, op=op)
    run.train(heads[1], optimizer, [0])
    for step in range(1, 4):
        heads[0].zero_grad()
        run.backward(heads[0], step)
        optimizer.step()
    return heads.state_dict(), gradients(heads)


@matches_one_process
def test_layers_are_unfrozen_and_frozen(run):
    model, seen = network(), []
    model[0].requires_grad_(False)
    optimizer = run.sgd(model)
    for phase, (first, last) in enumerate([(False, True), (True, True), (True, False), (True, True)]):
        model[0].requires_grad_(first)
        model[2].requires_grad_(last)
        for step in (2 * phase, 2 * phase + 1):
            optimizer.zero_grad()
            run.backward(model, step)
            seen.append(gradients(model))
            optimizer.step()
    return model.state_dict(), seen


@matches_one_process
def test_a_model_that_is_wholly_frozen_at_the_wrap(run):
    model = network().requires_grad_(False)
    optimizer = run.sgd(model)
    model.requires_grad_(True)
    run.backward(model, 0)
    seen = gradients(model)
    optimizer.step()
    return model.state_dict(), seen


@matches_one_process
def test_a_parameter_group_is_added_later(run):
    model = network()
    optimizer = run.sgd(model)
    run.train(model, optimizer, range(2))
    model.append(nn.Linear(FEATURES, FEATURES))
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.03})
    optimizer.zero_grad()
    run.backward(model, 2)
    seen = gradients(model)
    optimizer.step()
    run.train(model, optimizer, range(3, 5))
    return model.state_dict(), seen


@matches_one_process
def test_parameters_outside_the_optimizer_stay_local(run):
    model = network()
    optimizer = run.wrap(momentum_sgd(model[2].parameters()), model)
    model[0].bias.grad = torch.full([7], 1000.0 * hvd.rank())
    run.train(model, optimizer)
    assert (model[0].bias.grad - 1000 * hvd.rank()).abs().max() < 100
    return model.state_dict()


def train_and_watch(run, model, forward, **options):
    optimizer, seen = run.sgd(model, **options), []
    for step in range(4):
        optimizer.zero_grad()
        run.backward(forward, step)
        seen.append(gradients(model))
        optimizer.step()
    return model.state_dict(), seen


@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
@matches_one_process
def test_the_first_gradients_come_from_checkpoints(run, reentrant):
    model = nn.Sequential(network(), network(), network())

    def forward(inputs):
        hidden = checkpoint(model[1], model[0](inputs), use_reentrant=reentrant)
        return checkpoint(model[2], hidden, use_reentrant=reentrant)

    return train_and_watch(run, model, forward)


@matches_one_process
def test_all_gradients_come_from_nested_checkpoints(run):
    model = nn.Sequential(network(), network())

    def outer(hidden):
        return checkpoint(model[1], checkpoint(model[0], hidden, use_reentrant=True), use_reentrant=True)

    def forward(inputs):
        return checkpoint(outer, inputs.requires_grad_(), use_reentrant=True)

    return train_and_watch(run, model, forward)


@with_average_and_sum
@matches_one_process
def test_a_block_is_shared_by_reentrant_checkpoints_and_the_outer_graph(run, op):
    model = nn.ModuleDict({"stem": network(), "shared": network()})

    def forward(inputs):
        hidden = model["shared"](model["stem"](inputs))
        for _ in range(2):
            hidden = hidden + checkpoint(model["shared"], hidden, use_reentrant=True)
        return model["shared"](hidden)

    return train_and_watch(run, model, forward, op=op)


@matches_one_process
def test_a_checkpoint_does_not_count_as_a_pass(run):
    model, seen = nn.Sequential(network(), network()), []
    optimizer = run.sgd(model, backward_passes_per_step=3)
    for step in range(3):
        optimizer.zero_grad()
        for index in range(3 * step, 3 * step + 3):
            run.backward(lambda inputs: checkpoint(model[1], model[0](inputs), use_reentrant=True), index)
            if run.distributed and index == 3 * step + 1:
                assert len({*hvd.allgather_object(model[1][2].bias.grad.sum().item())}) == hvd.size()
        seen.append(gradients(model))
        optimizer.step()
    return model.state_dict(), seen


@matches_one_process
def test_a_penalty_on_gradients_from_autograd_grad(run):
    model = network()
    optimizer = run.sgd(model)

    def penalised_loss(rank, step):
        inputs, targets = batch(rank, step)
        loss = (model(inputs.requires_grad_()) - targets).square().mean()
        slopes = torch.autograd.grad(loss, [inputs, *model.parameters()], create_graph=True)
        return loss + sum(slope.square().sum() for slope in slopes) / 8

    for step in range(4):
        optimizer.zero_grad()
        run.combine(penalised_loss(rank, step) for rank in run.ranks).backward()
        optimizer.step()
    return model.state_dict()


@with_average_and_sum
@matches_one_process
def test_backward_with_create_graph(run, op):
    model, seen = network(), []
    optimizer = run.sgd(model, op=op)
    for step in range(3):
        optimizer.zero_grad()
        for index in (2 * step, 2 * step + 1):
            run.loss(model, index).backward(create_graph=True)
            seen.append(gradients(model))
        optimizer.step()
    return model.state_dict(), seen


@matches_one_process
def test_backward_twice_through_one_graph_for_chosen_inputs(run):
    model = network()
    optimizer = run.sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        loss = run.loss(model, step)
        loss.backward(inputs=list(model[2].parameters()), retain_graph=True)
        assert model[0].weight.grad is None
        loss.backward()
        optimizer.step()
    return model.state_dict()


class Blocker(torch.autograd.Function):
    """Gives its second input no gradient, though autograd still visits it."""

    @staticmethod
    def forward(context, inputs, blocked):
        return inputs + blocked

    @staticmethod
    def backward(context, gradient):
        return gradient, None


@matches_one_process
def test_a_parameter_whose_gradient_is_undefined_counts_as_unused(run):
    model = nn.ModuleList([network(), nn.ParameterList([torch.ones(FEATURES)])])
    return train_and_watch(run, model, lambda inputs: Blocker.apply(model[0](inputs), model[1][0]))


def backward_that_fails_halfway(model, rank, step):
    def fail(_gradient):
        raise MemoryError

    def forward(inputs):
        hidden = model[0](inputs)
        hidden.register_hook(fail)
        return model[1](hidden)

    with pytest.raises(MemoryError):
        batch_loss(forward, rank, step).backward()


@with_average_and_sum
@pytest.mark.parametrize("set_to_none", [True, False])
@matches_one_process
def test_all_ranks_drop_the_batches_whose_backward_raised(run, op, set_to_none):
    model = nn.Sequential(network(), network())
    optimizer = run.sgd(model, op=op)
    for step in range(7):
        optimizer.zero_grad(set_to_none=set_to_none)
        if step in (0, 3, 4):
            backward_that_fails_halfway(model, run.ranks[0], step)
            continue
        run.backward(model, step)
        optimizer.step()
    return model.state_dict()


def one_rank_retries_a_backward_that_raised(run):
    model = nn.Sequential(network(), network())
    optimizer = run.sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        if step == 2 and 1 in run.ranks:
            backward_that_fails_halfway(model, 1, 99)
            optimizer.zero_grad()
        run.backward(model, step)
        optimizer.step()
    return model.state_dict()


@on_ranks
def test_one_rank_can_retry_a_backward_that_raised_before_any_bucket_left():
    compare_with_one_process(one_rank_retries_a_backward_that_raised)


@pytest.mark.parametrize("environment", [{"HOROVOD_FUSION_THRESHOLD": "64"}], ids=["tiny-buckets"])
@on_ranks
def test_a_retry_on_one_rank_after_a_bucket_left_is_an_error_on_all():
    with pytest.raises(hvd.HorovodInternalError, match=r"backward\(\) raised on rank 1 but not"):
        compare_with_one_process(one_rank_retries_a_backward_that_raised)
    assert_runtime_works()
