import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_equal, sample
from support.training import FEATURES, gradients, matches_one_process, network, with_average_and_sum

with_both_transports = pytest.mark.parametrize("sparse_as_dense", [False, True], ids=["sparse", "as-dense"])


def entries(rank, count):
    """Rows of a 6 x 2 tensor. Row 0 comes from every rank that has entries."""
    rows = torch.tensor([[0, 1 + rank, 5][:count]], dtype=torch.int64)
    return torch.sparse_coo_tensor(rows, hvd.size() * sample(rank, [count, 2]), (6, 2))


@with_average_and_sum
@on_ranks
def test_the_result_holds_the_entries_of_all_ranks(op):
    inputs = [entries(rank, count=3 - rank % 2) for rank in all_ranks()]
    finish = hvd.sparse_allreduce_async(inputs[hvd.rank()], "table", op)
    result = finish()
    assert result.layout == torch.sparse_coo
    assert not result.is_coalesced()
    assert_equal(result._indices(), torch.cat([tensor._indices() for tensor in inputs], dim=1))
    divisor = hvd.size() if op == hvd.Average else 1
    assert_equal(result.to_dense(), sum(tensor.to_dense() for tensor in inputs) / divisor)


@on_ranks
def test_some_or_all_ranks_have_no_entries():
    for counts in ([0, *[2] * (hvd.size() - 1)], [0] * hvd.size()):
        inputs = [entries(rank, count) for rank, count in enumerate(counts)]
        result = hvd.sparse_allreduce_async(inputs[hvd.rank()], "table", hvd.Sum)()
        assert_equal(result.to_dense(), sum(tensor.to_dense() for tensor in inputs), counts)


@on_ranks
def test_two_sparse_dimensions_on_a_process_set():
    subset = hvd.add_process_set(all_ranks()[1:])
    if subset.included():
        dense = [subset.size() * sample(rank, [4, 5], torch.float64).relu() for rank in all_ranks()]
        result = hvd.sparse_allreduce_async(dense[hvd.rank()].to_sparse(), "matrix", hvd.Average, subset)()
        assert_equal(result.to_dense(), sum(dense[1:]) / subset.size())


class Lookup(nn.Module):
    """Most rows of the table go unused in a batch, and ranks use different ones."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(60, FEATURES, sparse=True)
        self.head = network()

    def forward(self, inputs):
        return self.head(self.table((inputs[:, :2] * 1000).long() % 60).sum(dim=1))


def plain_sgd(run, model, **options):
    return run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model, **options)


@with_both_transports
@matches_one_process
def test_sparse_adam_moves_only_the_rows_that_some_rank_used(run, sparse_as_dense):
    model = Lookup()
    optimizer = torch.optim.SparseAdam(model.table.parameters(), lr=0.1)
    run.train(model, run.wrap(optimizer, model, sparse_as_dense=sparse_as_dense))
    return model.table.state_dict()


@with_both_transports
@with_average_and_sum
@matches_one_process
def test_sparse_and_dense_gradients_accumulate_in_one_optimizer(run, sparse_as_dense, op):
    model = Lookup()
    optimizer = plain_sgd(run, model, sparse_as_dense=sparse_as_dense, op=op)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 2)
        run.backward(model, 2 * step)
        run.backward(model, 2 * step + 1)
        assert model.table.weight.grad.is_sparse
        optimizer.step()
    return model.state_dict(), gradients(model)


@with_both_transports
@pytest.mark.parametrize("rank_0", ["bypasses the table", "runs no backward"])
@matches_one_process
def test_a_rank_that_never_saw_a_sparse_gradient_gets_one(run, sparse_as_dense, rank_0):
    model = Lookup()
    optimizer = plain_sgd(run, model, sparse_as_dense=sparse_as_dense)
    for step in range(3):
        optimizer.zero_grad()
        if rank_0 == "bypasses the table":
            run.backward_each(lambda rank: model.head if rank == 0 else model, step)
        else:
            run.backward(model, step, only=all_ranks()[1:])
        optimizer.step()
        assert model.table.weight.grad.is_sparse
    return model.state_dict()


@with_both_transports
@matches_one_process
def test_a_table_that_no_rank_used_keeps_no_gradient(run, sparse_as_dense):
    model, seen = Lookup(), []
    optimizer = plain_sgd(run, model, sparse_as_dense=sparse_as_dense)
    for step, forward in enumerate([model.head, model, model.head, model]):
        run.train(forward, optimizer, [step])
        seen.append(gradients(model))
    return model.state_dict(), seen


@with_both_transports
@pytest.mark.parametrize("batches_of_rank_0", [0, 2])
@matches_one_process
def test_a_joined_rank_serves_sparse_gradients(run, sparse_as_dense, batches_of_rank_0):
    model = Lookup()
    optimizer = plain_sgd(run, model, sparse_as_dense=sparse_as_dense)
    for step, active in run.uneven_steps(lambda rank: batches_of_rank_0 + 2 * rank):
        optimizer.zero_grad()
        run.backward(model, step, only=active)
        optimizer.step()
    run.join(model)
    return model.state_dict()
