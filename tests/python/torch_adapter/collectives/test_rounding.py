"""The last bits of a reduction: where it rounds, and that timing and fusion change nothing."""

import math
import random
from fractions import Fraction

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.setups import needs_rank_order
from support.tensors import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    UNSIGNED,
    assert_all_equal,
    assert_equal,
    digest,
    mine,
    my_rows,
    noises,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend

# No multiple of a vector's width, so both the vector loop and its tail run.
LENGTH = 1003


@needs_rank_order
@on_ranks
def test_floats_sum_in_rank_order_and_average_divides():
    for dtype in FLOATS + COMPLEX:
        for length in (LENGTH, 100 * LENGTH):
            inputs = noises([length], dtype)
            for op in (hvd.Sum, hvd.Average):
                expected = reduced(inputs, op)
                assert_equal(hvd.allreduce(mine(inputs), op=op), expected, f"allreduce, op {op}")
                assert_equal(hvd.reducescatter(mine(inputs), op=op), my_rows(expected), f"scatter, op {op}")


@needs_rank_order
@pytest.mark.parametrize(("prescale", "postscale"), [(0.3, 1.0), (1.0, 0.7), (0.3, 0.7)])
@on_ranks
def test_floats_round_after_the_prescale_and_after_the_postscale(prescale, postscale):
    for dtype in FLOATS + COMPLEX:
        inputs = noises([LENGTH], dtype)
        result = hvd.allreduce(mine(inputs), op=hvd.Sum, prescale_factor=prescale, postscale_factor=postscale)
        assert_equal(result, reduced(inputs, hvd.Sum, prescale, postscale))


@needs_rank_order
@on_ranks
def test_a_float16_average_does_not_overflow_on_the_way():
    tensor = torch.full([LENGTH], 60000.0, dtype=torch.float16)
    assert_equal(hvd.allreduce(tensor), tensor)


@pytest.mark.parametrize(("prescale", "postscale"), [(2.7, 1.0), (1.0, 0.7), (1.5, 1.3)])
@on_ranks
def test_integers_scale_in_float64_and_cut_toward_zero(prescale, postscale):
    for dtype in INTEGERS:
        inputs = samples([LENGTH], dtype)
        result = hvd.allreduce(mine(inputs), op=hvd.Sum, prescale_factor=prescale, postscale_factor=postscale)
        assert_equal(result, reduced(inputs, hvd.Sum, prescale, postscale))


@on_ranks
def test_an_int32_is_not_scaled_in_float32():
    tensor = torch.tensor([2**27 + 2], dtype=torch.int32)
    assert hvd.allreduce(tensor, op=hvd.Max, prescale_factor=0.5).item() == 2**26 + 1


@on_ranks
def test_an_integer_average_is_exact_and_cut_toward_zero():
    size = hvd.size()
    totals = [3 * size, 3 * size - 1, -3 * size, 1 - 3 * size]
    for dtype in INTEGERS:
        count = 2 if dtype in UNSIGNED else 4
        tensor = torch.tensor(totals[:count] if hvd.rank() == 0 else [0] * count).to(dtype)
        assert_equal(hvd.allreduce(tensor), torch.tensor([3, 2, -3, -2][:count]).to(dtype))


def extremes(dtype):
    """A row for each rank, and their exact averages, cut toward zero. Most of the sums do not fit."""
    limits, size = torch.iinfo(dtype), hvd.size()
    rows = [
        [
            limits.max,
            limits.min,
            limits.max - 3 * rank,
            limits.min + 3 * rank,
            limits.max if rank else limits.min,
        ]
        for rank in range(size)
    ]
    return rows, [math.trunc(Fraction(sum(column), size)) for column in zip(*rows)]


@on_ranks
def test_an_integer_average_is_exact_although_the_sum_does_not_fit():
    for dtype in INTEGERS:
        rows, averages = extremes(dtype)
        for repeats in (hvd.size(), 3000 * hvd.size()):
            tensor = torch.tensor(rows[hvd.rank()] * repeats, dtype=dtype)
            assert hvd.allreduce(tensor).tolist() == averages * repeats, dtype
            assert hvd.grouped_allreduce([tensor, tensor])[1].tolist() == averages * repeats, dtype
            assert hvd.reducescatter(tensor).tolist() == averages * (repeats // hvd.size()), dtype


@on_ranks
def test_an_int64_sum_is_scaled_before_it_wraps():
    total = hvd.allreduce(torch.tensor([2**62, -(2**63)]), op=hvd.Sum, postscale_factor=0.25)
    assert total.tolist() == [hvd.size() * 2**60, -hvd.size() * 2**61]


@on_ranks
def test_a_sparse_integer_average_is_exact_too():
    for dtype in (torch.uint8, torch.int32, torch.int64):
        rows, averages = extremes(dtype)
        tensor = torch.tensor(rows[hvd.rank()], dtype=dtype).to_sparse()
        assert hvd.sparse_allreduce_async(tensor, None, hvd.Average)().to_dense().tolist() == averages


def test_all_ranks_get_the_same_bits(job):
    def average_noise():
        lengths = (1, LENGTH, 70 * LENGTH)
        return digest(hvd.allreduce(mine(noises([length], dtype))) for dtype in FLOATS for length in lengths)

    assert len(set(job.run(average_noise))) == 1


@needs_rank_order
@pytest.mark.parametrize("environment", [{}, {"HOROVOD_FUSION_THRESHOLD": "0"}], ids=["fusion", "no-fusion"])
@on_ranks
def test_bits_are_the_same_alone_grouped_and_fused():
    lengths = [1, 7, LENGTH, 33, 20 * LENGTH, 2]
    tensors = [mine(noises([length], dtype, seed=length)) for dtype in FLOATS for length in lengths]
    alone = [hvd.allreduce(tensor) for tensor in tensors]
    assert_all_equal(hvd.grouped_allreduce(tensors), alone, "grouped")

    order = random.Random(hvd.rank()).sample(range(len(tensors)), len(tensors))
    handles = {index: hvd.allreduce_async(tensors[index], name=f"t{index}") for index in order}
    assert_all_equal([hvd.synchronize(handles[index]) for index in sorted(handles)], alone, "fused")
