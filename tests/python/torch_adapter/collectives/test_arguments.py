"""Ops that other libraries name, ops in the wrong place, and plain numbers in the place of tensors."""

import copy
import enum
import json
import pickle

import pytest
import torch
from torch import nn
from torch.distributed import ReduceOp

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_equal, last_rank, mine, my_rows, reduced, samples

TORCH_OPS = {"SUM": hvd.Sum, "AVG": hvd.Average, "MIN": hvd.Min, "MAX": hvd.Max, "PRODUCT": hvd.Product}


def result_of(collective, tensor, *arguments, **options):
    is_grouped = collective.startswith("grouped")
    result = getattr(hvd, collective)([tensor] if is_grouped else tensor, *arguments, **options)
    result = hvd.synchronize(result) if "async" in collective else result
    return result[0] if is_grouped else result


def forms_of(kind):
    return [name for name in hvd.__all__ if kind in name and "sparse" not in name and "object" not in name]


def test_ops_serve_as_ints_and_are_stored_as_such():
    ops = [hvd.Average, hvd.Sum, hvd.Product]
    assert repr(ops) == json.dumps(ops) == "[0, 1, 5]"
    assert [(type(op), op) for op in pickle.loads(pickle.dumps(ops))] == [(int, 0), (int, 1), (int, 5)]


def test_an_op_from_copied_settings_is_still_refused_in_the_place_of_average():
    with pytest.raises(ValueError, match="Pass an op by keyword"):
        hvd.allreduce(torch.ones(1), copy.deepcopy({"op": hvd.Sum})["op"])


@pytest.mark.parametrize("weights_only", [False, torch.__version__ >= "2.6"], ids=["any", "restricted"])
def test_a_checkpoint_may_hold_an_op(tmp_path, weights_only):
    torch.save({"op": hvd.Sum}, tmp_path / "checkpoint")
    assert torch.load(tmp_path / "checkpoint", weights_only=weights_only) == {"op": 1}


@on_ranks
def test_an_op_of_torch_gives_the_reduction_that_it_names():
    inputs = samples([6])
    for name, own in TORCH_OPS.items():
        for op in (getattr(ReduceOp, name), ReduceOp(getattr(ReduceOp, name))):
            for collective in forms_of("allreduce"):
                assert_equal(result_of(collective, mine(inputs), op=op), reduced(inputs, own), collective)
            if own not in (hvd.Sum, hvd.Average):
                continue
            for collective in forms_of("reducescatter"):
                result = result_of(collective, mine(inputs), op=op)
                assert_equal(result, my_rows(reduced(inputs, own)), collective)
            sparse = hvd.sparse_allreduce_async(3 * mine(inputs).to_sparse(), None, op)()
            assert_equal(sparse.to_dense(), reduced([3 * tensor for tensor in inputs], own), "sparse")


@on_ranks
def test_an_op_of_torch_serves_in_gradients():
    weight = nn.Parameter(torch.ones(hvd.size()))
    hvd.reducescatter(weight, op=ReduceOp.SUM).sum().backward()
    assert weight.grad.tolist() == [hvd.size()] * hvd.size()

    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=ReduceOp.SUM)
    optimizer.zero_grad()
    weight.sum().backward()
    assert (optimizer.op, weight.grad[0].item()) == (hvd.Sum, hvd.size())


@on_ranks
def test_other_things_that_pass_as_integers():
    foreign = enum.IntEnum("Foreign", {"SUM": 0, "TOTAL": hvd.Sum})
    for op in (foreign.SUM, foreign.TOTAL, torch.tensor(hvd.Sum)):
        assert hvd.allreduce(torch.ones(1), op=op).item() == hvd.size()
    for op in (True, False, torch.tensor(True), torch.tensor(1.5), 1.0, "sum", ReduceOp.PREMUL_SUM):
        for collective in forms_of("allreduce") + forms_of("reducescatter"):
            with pytest.raises(ValueError, match=r"op is .*Use hvd\.Average"):
                result_of(collective, torch.ones(6), op=op)


@on_ranks
def test_an_op_in_the_place_of_average_is_refused():
    for collective in forms_of("allreduce"):
        for op in (hvd.Sum, hvd.Average, hvd.Max, ReduceOp.SUM, ReduceOp.AVG, "sum", max):
            with pytest.raises(ValueError, match=r"True or False.*op=hvd\.Sum"):
                result_of(collective, torch.ones(1), op)
        for average, expected in (
            (True, 1),
            (1, 1),
            (False, hvd.size()),
            (0, hvd.size()),
            (torch.tensor(False), hvd.size()),
        ):
            with pytest.warns(DeprecationWarning, match="average="):
                assert result_of(collective, torch.ones(1), average).item() == expected


def assert_same(actual, expected):
    assert (type(actual), actual) == (type(expected), expected)


@on_ranks
def test_a_number_gives_what_python_would_compute():
    rank, size = hvd.rank(), hvd.size()
    for collective in (name for name in forms_of("allreduce") if not name.endswith("_")):
        for number, options, expected in [
            (0.1, {"op": hvd.Max}, 0.1),
            (rank, {}, sum(all_ranks()) / size),
            (0.5 if rank else 0, {}, 0.5 * (size - 1) / size),
            (2**62 + 5, {}, 2**62 + 5),
            (2**53 + 1, {"op": hvd.Sum}, size * (2**53 + 1)),
            (1, {"op": hvd.Sum, "prescale_factor": 0.5}, size / 2),
            (True, {"op": hvd.Sum}, size),
            (rank == 0, {}, 1 / size),
            (rank == 0, {"op": hvd.Min}, False),
            (1j, {"op": hvd.Sum}, size * 1j),
        ]:
            assert_same(result_of(collective, number, **options), expected)
    assert_same(hvd.allreduce(0.1, op=hvd.Max, compression=hvd.Compression.fp16), 0.1)
    for collective in ("broadcast", "broadcast_async"):
        for make in (int, float, bool):
            assert_same(result_of(collective, make(rank), last_rank()), make(last_rank()))


@on_ranks
def test_a_number_or_a_scalar_is_one_row_of_an_allgather():
    ranks = torch.arange(hvd.size())
    for collective in forms_of("allgather"):
        assert_equal(result_of(collective, hvd.rank()), ranks)
        assert_equal(result_of(collective, hvd.rank() + 0.1), ranks.double() + 0.1)
        assert_equal(result_of(collective, torch.tensor(float(hvd.rank()))), ranks.float())


@on_ranks
def test_gradients_pass_through_scalars_and_beside_numbers():
    loss = torch.tensor(1.0, requires_grad=True)
    count, total = hvd.grouped_allreduce([2, loss], op=hvd.Sum)
    assert_same(count, 2 * hvd.size())
    assert_equal(torch.autograd.grad(total, loss)[0], torch.tensor(float(hvd.size())))

    _, losses = hvd.grouped_allgather([0.5, loss])
    weighted = (losses * torch.arange(hvd.size())).sum()
    assert_equal(torch.autograd.grad(weighted, loss)[0], torch.tensor(float(hvd.rank())))


@on_ranks
def test_what_cannot_be_done_with_a_number_is_refused():
    for fragment, call in [
        ("cannot write a result into this float", lambda: hvd.allreduce_(1.5)),
        ("cannot write a result into this int", lambda: hvd.broadcast_async_(1, 0)),
        ("scalar", lambda: hvd.reducescatter(1.5)),
        ("scalar", lambda: hvd.alltoall(1.5)),
        ("does not fit in 64 bits", lambda: hvd.allreduce(2**63)),
        ("a tensor or a number, not list", lambda: hvd.allgather([1.5])),
    ]:
        with pytest.raises(ValueError, match=fragment):
            call()


@on_ranks
def test_all_ranks_skip_a_batch_that_one_found_bad():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    for step in range(4):
        optimizer.zero_grad()
        loss = (weight * (float("nan") if step == hvd.rank() % 2 else 10**step)).sum()
        if hvd.any_rank(not loss.isfinite()):
            continue
        loss.backward()
        optimizer.step()
    assert weight.item() == -1100


@on_ranks
def test_any_rank_asks_only_the_members_that_have_not_joined():
    others = hvd.add_process_set(all_ranks()[1:])
    if hvd.rank() != 0:
        assert hvd.any_rank(torch.tensor(hvd.rank() == 1), process_set=others) is True
        assert hvd.any_rank(0, name="bad") is False
    hvd.join()
