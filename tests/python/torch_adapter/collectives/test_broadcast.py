import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import MOVABLE, all_ranks, assert_all_equal, assert_equal, last_rank, mine, samples

pytestmark = pytest.mark.every_backend


@on_ranks
def test_out_of_place_forms_leave_the_input_alone():
    for dtype in MOVABLE:
        inputs = samples([5, 7], dtype)
        tensor = mine(inputs)
        for root in all_ranks():
            assert_equal(hvd.broadcast(tensor, root), inputs[root], f"blocking, root {root}")
            assert_equal(hvd.synchronize(hvd.broadcast_async(tensor, root)), inputs[root], f"root {root}")
        assert_equal(tensor, mine(inputs), "input")


@on_ranks
def test_in_place_forms_yield_their_input():
    for dtype in MOVABLE:
        inputs = samples([5, 7], dtype)
        for root in all_ranks():
            first, second = mine(inputs), mine(inputs)
            assert hvd.broadcast_(first, root) is first
            assert hvd.synchronize(hvd.broadcast_async_(second, root)) is second
            assert_all_equal([first, second], [inputs[root]] * 2, f"root {root}")


@on_ranks
def test_the_root_gets_a_copy_too():
    tensor = torch.ones(3)
    hvd.broadcast(tensor, 0).zero_()
    assert tensor.tolist() == [1, 1, 1]


@on_ranks
def test_every_bit_pattern_arrives_unchanged():
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    tensor = patterns if hvd.rank() == last_rank() else torch.zeros_like(patterns)
    assert_equal(hvd.broadcast(tensor.view(torch.float16), last_rank()).view(torch.int16), patterns)


@on_ranks
def test_pending_broadcasts_keep_their_own_roots():
    group = [samples([9], seed=seed) for seed in range(12)]
    roots = [index % hvd.size() for index in range(len(group))]
    handles = [hvd.broadcast_async(mine(inputs), root) for inputs, root in zip(group, roots)]
    expected = [inputs[root] for inputs, root in zip(group, roots)]
    assert_all_equal([hvd.synchronize(handle) for handle in handles], expected)


@on_ranks
def test_a_known_name_may_change_its_root():
    inputs = samples([9])
    for root in (0, 0, 1, 1, 0):
        assert_equal(hvd.broadcast(mine(inputs), root, "value", hvd.global_process_set), inputs[root], root)
