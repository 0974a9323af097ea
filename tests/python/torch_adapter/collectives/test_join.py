import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    SUMMABLE,
    all_ranks,
    assert_all_equal,
    assert_equal,
    assert_runtime_works,
    last_rank,
    mine,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend


def without_rank_0(inputs):
    return [torch.zeros_like(inputs[0]), *inputs[1:]]


@on_ranks
def test_all_ranks_agree_on_who_joined_last():
    last = hvd.join()
    assert last in all_ranks()
    assert hvd.allgather_object(last) == [last] * hvd.size()


@on_ranks
def test_ranks_run_out_one_after_another_in_every_epoch():
    for epoch in range(2 * hvd.size()):
        batches = [(rank + epoch) % hvd.size() + 1 for rank in all_ranks()]
        for batch in range(batches[hvd.rank()]):
            active = hvd.allreduce(torch.ones(1), name="active", op=hvd.Sum)
            assert active.item() == hvd.size() - batch
        assert hvd.join() == batches.index(hvd.size())


@on_ranks
def test_a_joined_rank_adds_zeros_and_counts_in_the_average():
    if hvd.rank() != 0:
        for dtype in INTEGERS + FLOATS + COMPLEX:
            inputs = samples([3, 5], dtype)
            for op in (hvd.Sum, hvd.Average):
                assert_equal(hvd.allreduce(mine(inputs), op=op), reduced(without_rank_0(inputs), op), op)
    assert hvd.join() != 0


@pytest.mark.parametrize("op_name", ["Min", "Max", "Product"])
@on_ranks
def test_a_joined_rank_adds_the_identity_of_the_op(op_name):
    op = getattr(hvd, op_name)
    if hvd.rank() != 0:
        for dtype in SUMMABLE if op == hvd.Product else [torch.bool, *INTEGERS, *FLOATS]:
            inputs = samples([41], dtype)
            assert_equal(hvd.allreduce(mine(inputs), op=op), reduced(inputs[1:], op))
        inputs = samples([41])
        scaled = hvd.allreduce(mine(inputs), op=op, prescale_factor=-2.0)
        assert_equal(scaled, reduced(inputs[1:], op, -2.0), "the identity is not scaled")
    assert hvd.join() != 0


@on_ranks
def test_infinity_is_the_identity_of_min_and_max():
    if hvd.rank() != 0:
        for dtype in FLOATS:
            infinity = torch.tensor([float("inf")], dtype=dtype)
            assert_equal(hvd.allreduce(infinity, op=hvd.Min), infinity)
            assert_equal(hvd.allreduce(-infinity, op=hvd.Max), -infinity)
    assert hvd.join() != 0


@on_ranks
def test_a_joined_rank_serves_large_grouped_and_fused_requests():
    if hvd.rank() != 0:
        group = [samples([length], seed=length) for length in (3, 0, 200_001, 17)]
        expected = [reduced(without_rank_0(inputs), hvd.Sum) for inputs in group]
        assert_all_equal(hvd.grouped_allreduce([*map(mine, group)], op=hvd.Sum), expected, "grouped")
        handles = [hvd.allreduce_async_(mine(inputs), op=hvd.Sum) for inputs in group]
        assert_all_equal([*map(hvd.synchronize, handles)], expected, "fused")
    assert hvd.join() != 0


@on_ranks
def test_a_join_completes_a_request_that_was_waiting_for_that_rank():
    handle = hvd.allreduce_async(torch.ones(1), name="early", op=hvd.Sum) if hvd.rank() != 0 else None
    hvd.barrier()
    if handle is not None:
        assert hvd.synchronize(handle).item() == hvd.size() - 1
    assert hvd.join() != 0


@on_ranks
def test_a_request_from_before_the_join_keeps_its_values():
    handle = hvd.allreduce_async(torch.ones(1), name="last", op=hvd.Sum)
    hvd.join()
    assert hvd.synchronize(handle).item() == hvd.size()


@on_ranks
def test_unnamed_requests_match_again_after_a_join():
    for _ in range(3 * hvd.rank()):
        hvd.allreduce(torch.ones(2))
    assert hvd.join() == last_rank()
    assert_runtime_works()


@on_ranks
def test_other_kinds_fail_while_a_rank_has_joined():
    if hvd.rank() != 0:
        for collective in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda t: hvd.broadcast(t, 1)):
            with pytest.raises(hvd.HorovodInternalError, match="not supported with Join"):
                collective(torch.ones(hvd.size()))
    assert hvd.join() != 0
    assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == all_ranks()


@on_ranks
def test_a_joined_rank_does_not_disturb_a_set_that_it_is_not_in():
    others = hvd.add_process_set(all_ranks()[1:])
    if others.included():
        # Rank 0 has joined once this returns.
        hvd.allreduce(torch.ones(1))
        assert hvd.allgather(torch.tensor([hvd.rank()]), process_set=others).tolist() == others.ranks
    assert hvd.join() != 0


@on_ranks
def test_a_joined_rank_serves_the_sets_that_it_is_in():
    subset = hvd.add_process_set(all_ranks()[:-1])
    if hvd.rank() != 0:
        if subset.included():
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=subset).item() == subset.size() - 1
        hvd.allreduce(torch.ones(1))
    assert hvd.join() != 0
