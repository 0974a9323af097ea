import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    MOVABLE,
    all_ranks,
    assert_all_equal,
    assert_equal,
    concatenated,
    mine,
    sample,
    samples,
)

pytestmark = pytest.mark.every_backend


def ragged(rows_of_rank, dtype=torch.float32):
    return [sample(rank, [rows_of_rank(rank), 3], dtype) for rank in all_ranks()]


@on_ranks
def test_rows_are_joined_in_rank_order():
    assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == all_ranks()


@on_ranks
def test_every_dtype_travels():
    for dtype in MOVABLE:
        inputs = samples([4, 3, 5], dtype)
        assert_equal(hvd.allgather(mine(inputs)), concatenated(inputs), "blocking")
        assert_equal(hvd.synchronize(hvd.allgather_async(mine(inputs))), concatenated(inputs), "async")


@on_ranks
def test_ranks_may_give_different_numbers_of_rows():
    for dtype in MOVABLE:
        inputs = ragged(lambda rank: 7 - 2 * rank, dtype)
        assert_equal(hvd.allgather(mine(inputs)), concatenated(inputs))


@on_ranks
def test_a_rank_may_give_no_rows():
    for idle in all_ranks():
        inputs = ragged(lambda rank, idle=idle: 0 if rank == idle else 2)
        assert_equal(hvd.allgather(mine(inputs)), concatenated(inputs), f"none from rank {idle}")


@on_ranks
def test_empty_results_keep_their_shape():
    assert_equal(hvd.allgather(torch.empty(0, 3)), torch.empty(0, 3))
    assert_equal(hvd.allgather(torch.empty(2, 0)), torch.empty(2 * hvd.size(), 0))


@on_ranks
def test_one_rank_changes_its_rows_under_a_known_name():
    for rows in (2, 2, 2, 5, 5, 0, 2):
        inputs = ragged(lambda rank, rows=rows: rows if rank == 1 else 2)
        assert_equal(hvd.allgather(mine(inputs), "rows"), concatenated(inputs), rows)


@on_ranks
def test_a_group_mixes_dtypes_and_row_counts():
    group = [
        ragged(lambda rank, shift=shift: (rank + shift) % 3, dtype) for shift, dtype in enumerate(MOVABLE)
    ]
    tensors, expected = [mine(inputs) for inputs in group], [concatenated(inputs) for inputs in group]
    assert_all_equal(hvd.grouped_allgather(tensors, "group", hvd.global_process_set), expected, "blocking")
    assert_all_equal(hvd.synchronize(hvd.grouped_allgather_async(tensors)), expected, "async")
