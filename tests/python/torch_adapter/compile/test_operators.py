"""The collectives inside a compiled graph send what the eager calls send, and give the same results."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hvdcpp.torch as hvd
from support.compiling import compiled, needs_ordered_operators, on_two_ranks
from support.job import on_ranks
from support.script import hvdrun, run_script
from support.tensors import assert_all_equal, assert_equal, last_rank, sample

pytestmark = pytest.mark.slow


def every_collective(even, uneven, members, root):
    splits = [1 + hvd.rank()] + [0] * (members.size() - 1)
    exchanged, received = hvd.alltoall(even, splits, "rows", members)
    return [
        hvd.allreduce(even.t(), name="mean"),
        hvd.allreduce(even, op=hvd.Sum, prescale_factor=0.5, postscale_factor=8.0, process_set=members),
        *hvd.grouped_allreduce([even, even.double()], op=hvd.Sum, compression=hvd.Compression.fp16),
        hvd.broadcast(even, root, process_set=members),
        *hvd.grouped_allgather([uneven, even[0, 0]], process_set=members, gradient_op=hvd.Sum),
        hvd.reducescatter(even[:5], op=hvd.Sum, postscale_factor=0.25, process_set=members),
        hvd.alltoall(even),
        exchanged,
        received * hvd.size(),
    ]


def results_and_gradients(function, *arguments):
    leaves = [sample(hvd.rank(), shape).requires_grad_() for shape in ([6, 4], [2 + hvd.rank(), 3])]
    results = function(*leaves, *arguments)
    floats = [result for result in results if result.requires_grad]
    torch.autograd.backward(floats, [sample(hvd.rank(), r.shape, r.dtype, seed=3) for r in floats])
    return [*(result.detach() for result in results), *(leaf.grad for leaf in leaves)]


@needs_ordered_operators
@on_ranks
def test_each_collective_and_its_gradient_is_part_of_one_graph():
    arguments = hvd.global_process_set, last_rank()
    expected = results_and_gradients(every_collective, *arguments)
    whole = compiled(every_collective, fullgraph=True)
    torch.testing.assert_close(results_and_gradients(whole, *arguments), expected)
    mixed = whole if hvd.rank() == 0 else every_collective
    torch.testing.assert_close(results_and_gradients(mixed, *arguments), expected)


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_no_call_is_dropped_merged_moved_or_run_while_tracing():
    def function(x):
        hvd.allreduce(x[:1])
        twice = hvd.allreduce(x, op=hvd.Sum) + hvd.allreduce(x, op=hvd.Sum)
        constant = hvd.allreduce(torch.tensor(1.0), op=hvd.Sum)
        return hvd.allreduce(x[:2]).sum() + twice * constant

    x = sample(hvd.rank(), [4])
    expected = function(x)
    assert_equal((compiled(function, fullgraph=True) if hvd.rank() == 0 else function)(x), expected)


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_results_go_into_inputs_and_outputs():
    def function(a, b, weight, gathered):
        hvd.allreduce_(a, op=hvd.Max)
        hvd.grouped_allreduce_([a[0], b], op=hvd.Sum)
        hvd.broadcast_(weight, 1)
        hvd.allgather(b, out=gathered)

    def written(call, rows):
        tensors = [sample(hvd.rank(), [2, 3], seed=seed) for seed in range(3)] + [torch.zeros(rows, 3)]
        tensors[2].requires_grad_()
        call(*tensors)
        return [tensor.detach() for tensor in tensors]

    whole = compiled(function, fullgraph=True, dynamic=False)
    assert_all_equal(written(whole, 2 * hvd.size()), written(function, 2 * hvd.size()))
    with pytest.raises(ValueError, match="out has 1 rows, but the result has"):
        written(whole, 1)


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_a_graph_follows_its_op_its_process_set_and_its_shapes():
    def function(x, op, members):
        return hvd.allreduce(x, op=op, process_set=members), hvd.reducescatter(x, process_set=members)

    whole = compiled(function, fullgraph=True)
    last = hvd.add_process_set([last_rank()])
    everyone = hvd.global_process_set
    for rows, op, members in [(4, hvd.Sum, everyone), (4, hvd.Max, everyone), (7, hvd.Max, last)]:
        if members.included():
            x = sample(hvd.rank(), [rows, 2])
            assert_all_equal(whole(x, op, members), function(x, op, members))


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_a_checkpoint_and_a_transform_can_hold_a_collective():
    def inner(x):
        return hvd.allreduce(x.sin()).cos()

    def function(even, uneven):
        per_row = torch.func.vmap(torch.func.grad(lambda row: inner(row).sum()))(even.detach())
        return [checkpoint(inner, even, use_reentrant=False), per_row, uneven * 2]

    actual = results_and_gradients(compiled(function, fullgraph=True))
    torch.testing.assert_close(actual, results_and_gradients(function))


@on_two_ranks
@on_ranks
def test_without_fullgraph_the_graph_breaks_where_it_must():
    def function(even, uneven):
        count = hvd.allreduce(hvd.rank(), op=hvd.Sum)
        return [hvd.allreduce(even) * count, hvd.allgather(uneven), hvd.allreduce_(even.detach().clone())]

    torch.testing.assert_close(results_and_gradients(compiled(function)), results_and_gradients(function))


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_dynamo_stays_out_of_the_calls_that_are_no_operators():
    def function(x):
        total = hvd.synchronize(hvd.allreduce_async(x + 1, op=hvd.Sum))
        return total * hvd.allreduce(1, op=hvd.Sum), hvd.allgather_object(hvd.rank())

    # Dynamo warns of each native function that it meets.
    with mock.patch("torch._dynamo.utils.warn_once") as warn:
        total, ranks = compiled(function)(torch.zeros(1))
    assert (total.item(), ranks) == (4, [0, 1])
    warn.assert_not_called()


def import_and_reduce():
    import sys

    import torch

    import hvdcpp.torch as hvd

    hvd.init()
    hvd.allreduce(torch.ones(1, requires_grad=True)).backward()
    assert "torch._dynamo" not in sys.modules


def test_eager_collectives_do_not_import_dynamo():
    assert run_script(hvdrun(1), import_and_reduce).exit_code == 0
