"""Reduce, gather and scatter of tensors, with their gradients; and the bitwise ops."""

import functools

import pytest
import torch
from torch.distributed import ReduceOp

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    MOVABLE,
    NUMBERS,
    all_ranks,
    assert_equal,
    concatenated,
    last_rank,
    mine,
    my_rows,
    reduced,
    sample,
    samples,
)


@on_ranks
def test_reduce_of_every_dtype_changes_only_the_roots_tensor_and_version():
    root = last_rank()
    for dtype in NUMBERS:
        inputs = samples([4, 3], dtype)
        tensor, expected = mine(inputs).t(), reduced(inputs, hvd.Sum, 2.0).t()
        options = {"op": hvd.Sum, "prescale_factor": 2.0}
        results = [
            hvd.reduce(tensor, root, **options),
            hvd.synchronize(hvd.reduce_async(tensor, root, **options)),
        ]
        version = tensor._version
        assert hvd.reduce_(tensor, root, **options) is tensor
        if hvd.rank() == root:
            assert tensor._version > version
            for result in (*results, tensor):
                assert_equal(result, expected)
        else:
            assert (results, tensor._version) == ([None, None], version)
            assert_equal(tensor, mine(inputs).t())


@on_ranks
def test_reduce_takes_numbers_and_compression():
    fp16 = hvd.Compression.fp16
    number = hvd.reduce(hvd.rank(), 0, compression=fp16)
    tensor = hvd.reduce(torch.tensor([1 + 2**-12]), 0, compression=fp16, op=hvd.Max)
    if hvd.rank() == 0:
        assert (type(number), number) == (float, last_rank() / 2)
        assert_equal(tensor, torch.ones(1))
    else:
        assert number is tensor is None


@on_ranks
def test_gather_and_scatter_move_every_dtype():
    for dtype in MOVABLE:
        parts = [sample(rank, [rank + 1, 2], dtype) for rank in all_ranks()]
        whole = concatenated(parts)
        splits = torch.tensor([len(part) for part in parts], dtype=torch.int32)
        for gathered in (hvd.gather(mine(parts), 1), hvd.synchronize(hvd.gather_async(mine(parts), 1))):
            assert_equal(gathered, whole if hvd.rank() == 1 else whole[:0])
        assert_equal(hvd.scatter(gathered, 1, splits), mine(parts))
        assert_equal(hvd.synchronize(hvd.scatter_async(gathered, 1, splits.tolist())), mine(parts))


@on_ranks
def test_the_gradient_of_gather_is_my_rows_of_the_roots():
    rows = [2 * rank for rank in all_ranks()]
    tensor, weights = torch.ones(rows[hvd.rank()], 3, requires_grad=True), sample(0, [sum(rows), 3])
    gathered = hvd.gather(tensor, 1)
    (gathered * weights[: len(gathered)]).sum().backward()
    assert_equal(tensor.grad, weights.split(rows)[hvd.rank()])

    scalar = torch.tensor(1.0 + hvd.rank(), requires_grad=True)
    (slope,) = torch.autograd.grad(hvd.gather(scalar, 0).pow(3).sum(), scalar, create_graph=True)
    assert (slope, torch.autograd.grad(slope, scalar)[0]) == (3 * scalar**2, 6 * scalar)


@on_ranks
def test_the_gradient_of_scatter_comes_together_on_the_root():
    tensor = torch.ones(hvd.size() + 2, requires_grad=True)
    (hvd.scatter(tensor, 1, [1] * hvd.size()) * (hvd.rank() + 1)).sum().backward()
    expected = [rank + 1 for rank in all_ranks()] if hvd.rank() == 1 else [0] * hvd.size()
    assert tensor.grad.tolist() == [*expected, 0, 0]

    weights = sample(0, [2 * hvd.size()])
    tensor = torch.ones(len(weights) if hvd.rank() == 0 else 0, requires_grad=True)
    hvd.scatter(tensor, 0).backward(my_rows(weights))
    assert_equal(tensor.grad, weights[: len(tensor)])


@on_ranks
def test_a_backward_pass_on_the_root_alone_is_reported():
    gathered = hvd.gather(torch.ones(1, requires_grad=True), 0)
    with pytest.raises(hvd.HorovodInternalError, match="rank 0 waits in gather 'gradient of gather'"):
        gathered.sum().backward() if hvd.rank() == 0 else hvd.gather(1, 0)
    hvd.shutdown()
    hvd.init()


@on_ranks
def test_reduce_takes_a_loss_but_refuses_its_gradient():
    loss = 2 * torch.ones((), requires_grad=True)
    average = hvd.reduce(loss, 0)
    if hvd.rank() == 0:
        assert average.item() == 2
        with pytest.raises(RuntimeError, match=r"has no gradient.*hvd\.allreduce"):
            average.backward()
    with pytest.raises(ValueError, match=r"autograd has computed.*detach"):
        hvd.reduce_(loss, 0)


@on_ranks
def test_bitwise_ops_by_our_names_and_by_torchs():
    for ops, combine in [
        ((hvd.BitwiseAnd, ReduceOp.BAND), torch.bitwise_and),
        ((hvd.BitwiseOr, ReduceOp.BOR), torch.bitwise_or),
        ((hvd.BitwiseXor, ReduceOp.BXOR), torch.bitwise_xor),
    ]:
        for op, dtype in zip(2 * ops, (torch.bool, torch.uint8, torch.int16, torch.int64)):
            inputs = samples([37], dtype)
            expected = functools.reduce(combine, inputs)
            assert_equal(hvd.allreduce(mine(inputs), op=op), expected)
            assert_equal(hvd.reduce_(mine(inputs), 1, op=op), expected if hvd.rank() == 1 else mine(inputs))
    assert hvd.allreduce(1 << hvd.rank(), op=hvd.BitwiseOr) == 2 ** hvd.size() - 1
    assert hvd.allreduce(hvd.rank() == 0, op=hvd.BitwiseXor) is True
    with pytest.raises(ValueError, match="op is"):
        hvd.DistributedOptimizer(torch.optim.SGD([torch.ones(1, requires_grad=True)], 1), op=hvd.BitwiseOr)
