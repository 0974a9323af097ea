"""A compiled step, and compiled autograd."""

import pytest
import torch

import hvdcpp.torch as hvd
from support.compiling import compiled, on_two_ranks
from support.job import on_ranks
from support.training import compare_with_one_process, gradients, momentum_sgd, network

pytestmark = [pytest.mark.slow, on_two_ranks]


def train_with_compiled_step(run, shard, has_closure, counts):
    from torch._dynamo.utils import counters

    model, graphs = network(), []
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), lr=0.01), model, shard=shard)

    def step(loss):
        if has_closure:
            optimizer.step(lambda: loss.backward())
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()

    counters.clear()
    compiled_step = compiled(step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for index in range(3):
        compiled_step(run.loss(model, index))
    counts.append((sum(counters["graph_break"].values()), len(graphs)))
    return model.state_dict()


@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("has_closure", [False, True], ids=["no-closure", "closure"])
@on_ranks
def test_a_compiled_step_has_at_most_two_more_breaks_than_a_plain_one(shard, has_closure):
    counts = []
    digest = compare_with_one_process(
        train_with_compiled_step, shard=shard, has_closure=has_closure, counts=counts
    )
    assert len(set(hvd.allgather_object(digest))) == 1
    (plain_breaks, plain_graphs), (breaks, graphs) = counts
    assert breaks <= plain_breaks + 2
    assert graphs == plain_graphs > 0


def compiling_autograd():
    from torch._dynamo import compiled_autograd

    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    return enable(lambda graph: torch.compile(graph, backend="eager", fullgraph=True))


def train_with_compiled_autograd(run, op):
    model, seen = network(), []
    optimizer = run.wrap(momentum_sgd(model.parameters()), model, op=op)
    torch.compiler.reset()
    for index in range(4):
        loss = run.loss(model, index)
        if run.distributed and (index or hvd.rank()):
            with compiling_autograd():
                loss.backward()
        else:
            loss.backward()
        seen.append(gradients(model))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return seen, model.state_dict()


@on_ranks
def test_compiled_autograd_returns_with_reduced_gradients():
    # A sum must be scaled back before the next pass adds to it.
    digest = compare_with_one_process(train_with_compiled_autograd, op=hvd.Sum)
    assert len(set(hvd.allgather_object(digest))) == 1


@on_ranks
def test_compiled_autograd_gives_local_gradients_of_parameters_that_are_sent_early():
    weights = [torch.zeros(1 << 18, requires_grad=True) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=0))
    reduced, local = (sum(weight.sum() * hvd.rank() for weight in weights) for _ in range(2))
    reduced.backward()
    optimizer.step()
    torch.compiler.reset()
    with compiling_autograd():
        found = torch.autograd.grad(local, weights)
    assert all(gradient.eq(hvd.rank()).all() for gradient in found)
