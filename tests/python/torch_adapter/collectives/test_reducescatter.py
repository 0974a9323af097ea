import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    FLOATS,
    NUMBERS,
    SUMMABLE,
    assert_all_equal,
    assert_equal,
    mine,
    my_rows,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend


@on_ranks
def test_the_first_ranks_get_the_rows_that_are_left_over():
    rank = hvd.rank()
    expected = [0, 1, 2] if rank == 0 else [2 * rank + 1, 2 * rank + 2]
    assert hvd.reducescatter(torch.arange(2.0 * hvd.size() + 1)).tolist() == expected


@on_ranks
def test_every_dtype_sums_and_averages():
    for op, dtypes in [(hvd.Sum, SUMMABLE), (hvd.Average, NUMBERS)]:
        for dtype in dtypes:
            inputs = samples([11, 3], dtype)
            tensor, expected = mine(inputs), my_rows(reduced(inputs, op))
            assert_equal(hvd.reducescatter(tensor, op=op), expected, f"blocking, op {op}")
            assert_equal(hvd.synchronize(hvd.reducescatter_async(tensor, op=op)), expected, f"op {op}")
            assert_equal(tensor, mine(inputs), "input")


@on_ranks
def test_any_number_of_rows_is_shared_out():
    for rows in range(2 * hvd.size() + 1):
        for columns in (0, 3):
            inputs = samples([rows, columns])
            assert_equal(hvd.reducescatter(mine(inputs)), my_rows(reduced(inputs, hvd.Average)), rows)


@on_ranks
def test_a_group_mixes_dtypes_and_shapes():
    group = [samples([rows, 2], dtype) for rows, dtype in enumerate(NUMBERS)]
    tensors = [mine(inputs) for inputs in group]
    averages = [my_rows(reduced(inputs, hvd.Average)) for inputs in group]
    sums = [my_rows(reduced(inputs, hvd.Sum)) for inputs in group]
    assert_all_equal(hvd.grouped_reducescatter(tensors), averages, "blocking")
    assert_all_equal(hvd.synchronize(hvd.grouped_reducescatter_async(tensors, op=hvd.Sum)), sums, "async")


@on_ranks
def test_the_process_set_comes_before_the_factors():
    rest = (hvd.Sum, hvd.global_process_set, 0.5, 3.0)
    # Integers are cut after the prescale, which tells the two factors apart.
    for dtype in [torch.int32, *FLOATS]:
        inputs = samples([8, 3], dtype)
        tensor = mine(inputs)
        results = [
            hvd.reducescatter(tensor, "a", hvd.Compression.none, *rest),
            hvd.synchronize(hvd.reducescatter_async(tensor, "b", *rest)),
            *hvd.grouped_reducescatter([tensor], "c", hvd.Compression.none, *rest),
            *hvd.synchronize(hvd.grouped_reducescatter_async([tensor], "d", *rest)),
        ]
        assert_all_equal(results, [my_rows(reduced(inputs, hvd.Sum, 0.5, 3.0))] * 4)
