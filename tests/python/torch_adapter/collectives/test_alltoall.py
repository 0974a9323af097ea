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
    my_rows,
    sample,
    samples,
)

pytestmark = pytest.mark.every_backend


def exchange(rows, dtype=torch.float32, unsent=0):
    """This rank's tensor and splits, and the pair that it must get, when `rows(source, target)` are sent."""
    table = [[rows(source, target) for target in all_ranks()] for source in all_ranks()]
    inputs = [sample(source, [sum(table[source]) + unsent, 2], dtype) for source in all_ranks()]
    parts = [tensor.split([*splits, unsent])[hvd.rank()] for tensor, splits in zip(inputs, table)]
    received = torch.tensor([len(part) for part in parts], dtype=torch.int32)
    return mine(inputs), table[hvd.rank()], [concatenated(parts), received]


def uneven(source, target):
    return (2 * source + target) % 4


@on_ranks
def test_each_rank_gets_its_part_from_every_rank():
    tensor = torch.tensor([10 * hvd.rank() + target for target in all_ranks()])
    assert hvd.alltoall(tensor).tolist() == [10 * source + hvd.rank() for source in all_ranks()]


@on_ranks
def test_without_splits_the_parts_are_equal():
    for dtype in MOVABLE:
        inputs = samples([2 * hvd.size(), 3], dtype)
        assert_equal(hvd.alltoall(mine(inputs)), concatenated([my_rows(tensor) for tensor in inputs]))


@on_ranks
def test_the_handle_yields_the_received_splits_even_without_splits():
    tensor, _splits, expected = exchange(lambda source, target: source + 1)
    assert_all_equal(hvd.synchronize(hvd.alltoall_async(tensor)), expected)


@on_ranks
def test_splits_are_a_list_or_an_int32_tensor():
    for dtype in MOVABLE:
        tensor, splits, expected = exchange(uneven, dtype)
        assert_all_equal(hvd.alltoall(tensor, splits), expected, "list")
        assert_all_equal(hvd.alltoall(tensor, torch.tensor(splits, dtype=torch.int32)), expected, "tensor")
        assert_all_equal(hvd.synchronize(hvd.alltoall_async(tensor, splits)), expected, "async")


@on_ranks
def test_rows_beyond_the_splits_stay_behind():
    tensor, splits, expected = exchange(uneven, unsent=3)
    assert_all_equal(hvd.alltoall(tensor, splits), expected)


@on_ranks
def test_ranks_may_send_or_receive_nothing():
    patterns = {
        "only to rank 0": lambda source, target: 2 * (target == 0),
        "only from rank 1": lambda source, target: 2 * (source == 1),
        "nothing at all": lambda source, target: 0,
    }
    for pattern, rows in patterns.items():
        tensor, splits, expected = exchange(rows)
        assert_all_equal(hvd.alltoall(tensor, splits), expected, pattern)


@on_ranks
def test_large_parts_of_very_different_sizes():
    tensor, splits, expected = exchange(lambda source, target: 70001 * uneven(source, target) + target)
    assert_all_equal(hvd.alltoall(tensor, splits), expected)


@on_ranks
def test_a_known_name_may_change_its_splits_and_keep_its_shape():
    for favourite in (0, 0, 1, 0):
        tensor, splits, expected = exchange(lambda source, target, to=favourite: 3 if target == to else 1)
        assert_all_equal(hvd.alltoall(tensor, splits, "tokens", hvd.global_process_set), expected, favourite)
