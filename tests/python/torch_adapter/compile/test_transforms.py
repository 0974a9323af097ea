"""The collectives under torch.func, compared with autograd and with loops over the eager calls."""

import pytest
import torch
from torch import func

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import assert_equal, last_rank, sample

COLLECTIVES = [
    lambda x: hvd.allreduce(x, name="mean"),
    lambda x: hvd.allreduce(x[0, 0], op=hvd.Sum, prescale_factor=0.5),
    lambda x: hvd.grouped_allreduce([x, torch.ones(2, dtype=torch.int64)], op=hvd.Sum)[0],
    lambda x: hvd.broadcast(x, last_rank()),
    lambda x: hvd.allgather(x[: 1 + hvd.rank()], gradient_op=hvd.Sum),
    lambda x: hvd.allgather(x[0, 0]),
    lambda x: hvd.reducescatter(x[:5], op=hvd.Sum, postscale_factor=2.0),
    hvd.alltoall,
    lambda x: hvd.alltoall(x, [1 + hvd.rank()] * (hvd.size() - 1) + [0])[0],
]


def mine(*shape, seed=0):
    return sample(hvd.rank(), shape, seed=seed)


def gradient_by_autograd(loss, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(loss(leaf), leaf)[0]


@on_ranks
def test_grad_and_vjp_give_what_backward_gives():
    x = mine(6, 2)
    for collective in COLLECTIVES:

        def loss(x, collective=collective):
            return collective(x).square().sum()

        expected = gradient_by_autograd(loss, x)
        torch.testing.assert_close(func.grad(loss)(x), expected)
        result, pull_back = func.vjp(collective, x)
        torch.testing.assert_close(pull_back(2 * result)[0], expected)


@on_ranks
def test_jvp_sends_the_tangent_the_way_of_the_value():
    x, tangent = mine(6, 2), mine(6, 2, seed=1)
    for collective in COLLECTIVES:
        actual = func.jvp(collective, (x,), (tangent,))
        torch.testing.assert_close(actual, (collective(x), collective(tangent)))


@on_ranks
def test_vmap_gives_what_a_loop_gives():
    batch = mine(6, 3, 2)
    for collective in COLLECTIVES:

        def loss(x, collective=collective):
            return collective(x).square().sum()

        expected = torch.stack([collective(x) for x in batch.unbind(1)])
        torch.testing.assert_close(func.vmap(collective, in_dims=1)(batch), expected)
        expected = torch.stack([gradient_by_autograd(loss, x) for x in batch.unbind(1)])
        torch.testing.assert_close(func.vmap(func.grad(loss), in_dims=1)(batch), expected)


@on_ranks
def test_second_derivatives_are_those_of_autograd():
    x = mine(6, 2)
    for collective in COLLECTIVES:

        def loss(x, collective=collective):
            return collective(x).square().sum()

        def by_autograd(x, loss=loss):
            return (torch.autograd.grad(loss(x), x, create_graph=True)[0] + x).square().sum()

        if collective is not COLLECTIVES[3]:  # The eager broadcast has a second derivative on its root alone.
            actual = func.grad(lambda x, loss=loss: (func.grad(loss)(x) + x).square().sum())(x)
            torch.testing.assert_close(actual, gradient_by_autograd(by_autograd, x))


@on_ranks
def test_a_write_in_place_and_a_number_work_under_a_transform():
    def loss(x):
        return hvd.allreduce_(2 * x, op=hvd.Sum).sum() * hvd.allreduce(1, op=hvd.Sum)

    assert_equal(func.grad(loss)(mine(3)), torch.full([3], 2.0 * hvd.size() ** 2))
    batch = mine(2, 3)
    func.vmap(lambda row: hvd.broadcast_(row, 0))(batch)
    assert_equal(batch, sample(0, [2, 3]))


@on_ranks
def test_what_a_transform_cannot_do_is_refused():
    x = mine(2, 6)
    with pytest.raises(ValueError, match="only op=Average and op=Sum have a forward-mode derivative"):
        func.jvp(lambda x: hvd.allreduce(x, op=hvd.Max), (x,), (x,))
    with pytest.raises(ValueError, match="Adasum would mix the entries"):
        func.vmap(lambda x: hvd.allreduce(x, op=hvd.Adasum))(x)
    with pytest.raises(ValueError, match="cannot map over splits"):
        func.vmap(hvd.alltoall)(x, torch.ones(2, hvd.size(), dtype=torch.int32))
    with pytest.raises(ValueError, match="needs a tensor that has one"):
        func.vmap(hvd.reducescatter)(x[0])
    with pytest.raises(hvd.HorovodInternalError, match="shape"):
        func.vmap(hvd.allreduce)(x[: 1 + min(hvd.rank(), 1)])
