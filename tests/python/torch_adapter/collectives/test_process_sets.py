"""On two ranks the sets below have one member each; from three ranks on they overlap."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    all_ranks,
    assert_all_equal,
    assert_equal,
    assert_runtime_works,
    concatenated,
    last_rank,
    mine,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend


def all_but_the_last():
    return all_ranks()[:-1]


def all_but_the_first():
    return all_ranks()[1:]


def shut_down_together():
    hvd.barrier()
    hvd.shutdown()


def sum_of_ranks(process_set, name=None):
    return hvd.allreduce(torch.tensor(hvd.rank()), name=name, op=hvd.Sum, process_set=process_set).item()


@on_ranks
def test_the_global_set_is_one_object_that_holds_all_ranks():
    world = hvd.global_process_set
    shut_down_together()
    hvd.init()
    assert hvd.global_process_set is world
    assert (world.process_set_id, world.ranks) == (0, all_ranks())
    assert (world.size(), world.rank(), world.included()) == (hvd.size(), hvd.rank(), True)


@on_ranks
def test_a_set_has_no_id_size_or_rank_until_it_is_registered():
    subset = hvd.ProcessSet([1, 0])
    assert subset.ranks == [0, 1]
    assert (subset.process_set_id, subset.mpi_comm, subset.size(), subset.rank()) == (None,) * 4


@on_ranks
def test_members_and_outsiders_query_a_set():
    subset = hvd.ProcessSet(all_but_the_first())
    assert hvd.add_process_set(subset) is subset
    assert subset.size() == hvd.size() - 1
    assert subset.included() == (hvd.rank() != 0)
    if subset.included():
        assert subset.rank() == hvd.rank() - 1
    else:
        with pytest.raises(ValueError, match=r"(?i)process ?set"):
            subset.rank()


@on_ranks
def test_every_collective_runs_on_a_set():
    subset = hvd.add_process_set(all_but_the_first())
    if not subset.included():
        return
    inputs, on_subset = samples([2 * subset.size(), 3]), {"process_set": subset}
    tensor, members, average = mine(inputs), inputs[1:], reduced(inputs[1:], hvd.Average)
    my_part = slice(2 * subset.rank(), 2 * subset.rank() + 2)

    assert_equal(hvd.allreduce(tensor, **on_subset), average, "allreduce")
    assert_equal(hvd.allreduce_(mine(inputs), **on_subset), average, "allreduce_")
    assert_all_equal(hvd.grouped_allreduce([tensor], **on_subset), [average], "grouped_allreduce")
    assert_equal(hvd.allgather(tensor, **on_subset), concatenated(members), "allgather")
    assert_all_equal(hvd.grouped_allgather([tensor], **on_subset), [concatenated(members)], "grouped")
    assert_equal(hvd.alltoall(tensor, **on_subset), concatenated([t[my_part] for t in members]), "alltoall")
    assert_equal(hvd.reducescatter(tensor, **on_subset), average[my_part], "reducescatter")
    assert_all_equal(hvd.grouped_reducescatter([tensor], **on_subset), [average[my_part]], "grouped")
    hvd.barrier(**on_subset)
    for root in subset.ranks:
        assert_equal(hvd.broadcast(tensor, root, **on_subset), inputs[root], "the root is a global rank")
        assert hvd.broadcast_object(hvd.rank(), root, **on_subset) == root


@on_ranks
def test_a_set_of_ranks_that_are_not_neighbours():
    evens = hvd.add_process_set(all_ranks()[::2])
    if evens.included():
        inputs = samples([100_003])
        assert_equal(hvd.allreduce(mine(inputs), process_set=evens), reduced(inputs[::2], hvd.Average))


@on_ranks
def test_static_sets_are_numbered_from_one():
    sets = [hvd.ProcessSet(all_but_the_last()), hvd.ProcessSet(all_but_the_first())]
    shut_down_together()
    hvd.init(process_sets=sets)
    assert [subset.process_set_id for subset in sets] == [1, 2]
    for subset in sets:
        if subset.included():
            assert sum_of_ranks(subset) == sum(subset.ranks)


@on_ranks
def test_init_refuses_a_set_twice():
    lists = [[[0], [0]], [all_ranks()]]
    shut_down_together()
    for ranks_of_sets in lists:
        with pytest.raises(ValueError, match=r"(?i)process ?set"):
            hvd.init(process_sets=[hvd.ProcessSet(ranks) for ranks in ranks_of_sets])
        hvd.shutdown()
    hvd.init()
    assert_runtime_works()


@on_ranks
def test_init_accepts_the_word_dynamic():
    shut_down_together()
    hvd.init(process_sets="dynamic")
    assert hvd.add_process_set([0]).size() == 1


@on_ranks
def test_a_set_cannot_be_added_twice_or_with_unknown_ranks():
    hvd.add_process_set([0])
    for ranks in ([0], all_ranks()[::-1], [0, hvd.size()], [-1]):
        with pytest.raises(ValueError, match=r"(?i)process ?set"):
            hvd.add_process_set(ranks)
    assert_runtime_works()


@on_ranks
def test_removing_tells_whether_there_was_something_to_remove():
    subset = hvd.add_process_set(all_but_the_first())
    assert hvd.remove_process_set(subset) is True
    assert subset.process_set_id is None
    assert hvd.remove_process_set(subset) is False
    assert hvd.remove_process_set(hvd.global_process_set) is False
    assert_runtime_works()


@on_ranks
def test_sets_come_and_go_under_one_request_name():
    for turn in range(40):
        subset = hvd.add_process_set(all_but_the_first() if turn % 2 else all_but_the_last())
        assert hvd.allgather_object(subset.process_set_id) == [subset.process_set_id] * hvd.size()
        if subset.included():
            assert sum_of_ranks(subset, "total") == sum(subset.ranks)
        assert hvd.remove_process_set(subset)


@on_ranks
def test_shutdown_forgets_the_sets():
    subset = hvd.add_process_set([0])
    shut_down_together()
    hvd.init()
    assert subset.process_set_id is None
    assert hvd.add_process_set([0]).size() == 1


@on_ranks
def test_one_name_serves_several_sets_in_any_order():
    sets = [hvd.add_process_set(all_but_the_last()), hvd.add_process_set(all_but_the_first())]
    my_sets = [subset for subset in [hvd.global_process_set, *sets] if subset.included()]
    if hvd.rank() % 2:
        my_sets.reverse()
    for seed in range(10):
        inputs = samples([20_001], seed=seed)
        handles = [hvd.allreduce_async(mine(inputs), name="x", process_set=subset) for subset in my_sets]
        for subset, handle in zip(my_sets, handles):
            expected = reduced([inputs[rank] for rank in subset.ranks], hvd.Average)
            assert_equal(hvd.synchronize(handle), expected, subset.ranks)


@on_ranks
def test_each_set_may_have_its_own_thread():
    sets = [hvd.add_process_set(all_but_the_last()), hvd.add_process_set(all_but_the_first())]
    my_sets = [subset for subset in [hvd.global_process_set, *sets] if subset.included()]
    with ThreadPoolExecutor(max_workers=len(my_sets)) as pool:
        totals = list(pool.map(lambda subset: [sum_of_ranks(subset) for _ in range(50)], my_sets))
    assert totals == [[sum(subset.ranks)] * 50 for subset in my_sets]


@on_ranks
def test_a_waiting_set_does_not_hold_up_another(tmp_path):
    subset, done = hvd.add_process_set(all_but_the_last()), tmp_path / "done"
    if hvd.rank() == last_rank():
        while not done.exists():
            time.sleep(0.005)
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    if subset.included():
        assert sum_of_ranks(subset) == sum(subset.ranks)
        hvd.barrier(process_set=subset)
        done.touch()
    assert hvd.synchronize(handle).item() == hvd.size()


@on_ranks
def test_unnamed_requests_are_counted_for_each_set():
    subset = hvd.add_process_set(all_but_the_first())
    if subset.included():
        for _ in range(3):
            sum_of_ranks(subset)
    assert_runtime_works()


@on_ranks
def test_outsiders_cannot_call_a_collective_or_be_its_root():
    subset, tensor = hvd.add_process_set(all_but_the_first()), torch.ones(6)
    if subset.included():
        with pytest.raises(ValueError, match="invalid root rank"):
            hvd.broadcast_async(tensor, 0, process_set=subset)
        return
    for call in [
        lambda: hvd.allreduce_async(tensor, process_set=subset),
        lambda: hvd.grouped_allreduce_async([tensor], process_set=subset),
        lambda: hvd.allgather_async(tensor, process_set=subset),
        lambda: hvd.broadcast_async(tensor, 1, process_set=subset),
        lambda: hvd.alltoall_async(tensor, process_set=subset),
        lambda: hvd.reducescatter_async(tensor, process_set=subset),
        lambda: hvd.barrier(process_set=subset),
    ]:
        with pytest.raises(ValueError, match="not a member of the provided process set"):
            call()


@on_ranks
def test_a_set_that_is_not_registered_is_refused():
    with pytest.raises(ValueError, match=r"(?i)process ?set"):
        hvd.allreduce(torch.ones(1), process_set=hvd.ProcessSet([hvd.rank()]))
