"""Handles, names and the order in which ranks submit."""

import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    all_ranks,
    assert_all_equal,
    assert_equal,
    concatenated,
    last_rank,
    mine,
    my_rows,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend

with_every_cache_size = pytest.mark.parametrize(
    "environment",
    [{}, {"HOROVOD_CACHE_CAPACITY": "4"}, {"HOROVOD_CACHE_CAPACITY": "0"}],
    ids=["default-cache", "tiny-cache", "no-cache"],
)

ASYNC_FORMS = [
    lambda tensor, name: hvd.allreduce_async(tensor, name=name),
    lambda tensor, name: hvd.allgather_async(tensor, name=name),
    lambda tensor, name: hvd.alltoall_async(tensor, name=name),
    lambda tensor, name: hvd.reducescatter_async(tensor, name=name),
    lambda tensor, name: hvd.broadcast_async(tensor, 0, name),
    lambda tensor, name: hvd.grouped_allreduce_async([tensor, tensor], name=name),
]


def varied_request(index, seed):
    """A function that submits request number `index`, and the result that it must give."""
    dtype = (torch.float32, torch.int64, torch.float16)[index % 3]
    inputs, name, root = samples([1 + index, 2], dtype, seed), f"request.{index}", index % hvd.size()
    tensor = mine(inputs)
    return [
        (lambda: hvd.allreduce_async(tensor, name=name, op=hvd.Sum), reduced(inputs, hvd.Sum)),
        (lambda: hvd.allreduce_async_(tensor, name=name, op=hvd.Max), reduced(inputs, hvd.Max)),
        (lambda: hvd.allgather_async(tensor, name), concatenated(inputs)),
        (lambda: hvd.broadcast_async(tensor, root, name), inputs[root]),
        (lambda: hvd.reducescatter_async(tensor, name, hvd.Sum), my_rows(reduced(inputs, hvd.Sum))),
    ][index % 5]


def poll_until_done(handle):
    while not hvd.poll(handle):
        time.sleep(0.001)


@with_every_cache_size
@on_ranks
def test_ranks_submit_and_wait_in_different_orders():
    shuffler = random.Random(hvd.rank())
    for turn in range(4):
        requests = [varied_request(index, seed=turn) for index in range(30)]
        pending = [(submit(), expected) for submit, expected in shuffler.sample(requests, len(requests))]
        for handle, expected in shuffler.sample(pending, len(pending)):
            assert_equal(hvd.synchronize(handle), expected, f"turn {turn}")


@with_every_cache_size
@on_ranks
def test_several_threads_submit_and_wait():
    def work(index):
        for turn in range(20):
            submit, expected = varied_request(index, seed=turn)
            assert_equal(hvd.synchronize(submit()), expected, f"thread {index}, turn {turn}")

    with ThreadPoolExecutor(max_workers=5) as pool:
        list(pool.map(work, random.Random(hvd.rank()).sample(range(5), 5)))


@on_ranks
def test_another_thread_may_wait_for_a_handle():
    submit, expected = varied_request(0, seed=0)
    with ThreadPoolExecutor(max_workers=1) as pool:
        assert_equal(pool.submit(hvd.synchronize, submit()).result(), expected)


@on_ranks
def test_groups_match_by_name():
    groups = {name: [samples([3], seed=ord(name)), samples([2], seed=ord(name))] for name in "abc"}
    order = sorted(groups, reverse=hvd.rank() == 0)
    handles = {name: hvd.grouped_allreduce_async([*map(mine, groups[name])], name=name) for name in order}
    for name, handle in handles.items():
        assert_all_equal(hvd.synchronize(handle), [reduced(inputs, hvd.Average) for inputs in groups[name]])


@on_ranks
def test_thousands_of_requests_may_be_pending():
    order = range(3000) if hvd.rank() == 0 else reversed(range(3000))
    handles = {
        index: hvd.allreduce_async(torch.tensor(index), name=str(index), op=hvd.Sum) for index in order
    }
    totals = [hvd.synchronize(handles[index]).item() for index in range(3000)]
    assert totals == [index * hvd.size() for index in range(3000)]


@on_ranks
def test_pending_requests_keep_their_own_ops_and_factors():
    inputs = samples([9])
    variants = [
        (op, pre, post) for op in (hvd.Sum, hvd.Average, hvd.Min) for pre in (1, 2) for post in (1, 4)
    ]
    handles = [hvd.allreduce_async(mine(inputs), None, None, *variant) for variant in variants]
    for handle, variant in zip(handles, variants):
        assert_equal(hvd.synchronize(handle), reduced(inputs, *variant), variant)


@on_ranks
def test_poll_is_false_until_all_ranks_have_submitted():
    for submit in ASYNC_FORMS:
        if hvd.rank() == last_rank():
            hvd.barrier()
            handle = submit(torch.ones(hvd.size()), name="late")
        else:
            handle = submit(torch.ones(hvd.size()), name="late")
            assert hvd.poll(handle) is False
            hvd.barrier()
        poll_until_done(handle)
        assert hvd.poll(handle) is True
        assert hvd.synchronize(handle) is not None


@on_ranks
def test_a_request_advances_while_its_caller_does_something_else(tmp_path):
    # Rank 0 makes no call into the runtime until the others have their result.
    handle = hvd.allreduce_async(torch.ones(300_000), op=hvd.Sum)
    done = tmp_path / "done"
    while hvd.rank() == 0 and not done.exists():
        time.sleep(0.005)
    assert_equal(hvd.synchronize(handle), torch.full([300_000], float(hvd.size())))
    done.touch()


@on_ranks
def test_a_handle_is_an_int_that_yields_once():
    first, second = hvd.allreduce_async(torch.ones(1)), hvd.allreduce_async(torch.zeros(1))
    assert isinstance(first, int)
    assert hvd.synchronize(second).tolist() == [0]
    assert hvd.synchronize(first).tolist() == [1]
    assert hvd.synchronize(first) is None
    assert hvd.synchronize(10**6) is None


@on_ranks
def test_a_name_is_held_until_its_request_is_synchronized():
    tensor = torch.ones(hvd.size())
    for submit in ASYNC_FORMS:
        handle = submit(tensor, name="taken")
        # Time for the request to finish, which must not free the name.
        hvd.barrier()
        with pytest.raises(ValueError, match="same name as another tensor"):
            submit(tensor, name="taken")
        assert hvd.synchronize(handle) is not None
        assert hvd.synchronize(submit(tensor, name="taken")) is not None


@on_ranks
def test_a_poll_that_gives_true_frees_the_name():
    first = hvd.allreduce_async(torch.ones(1), name="loss")
    poll_until_done(first)
    second = hvd.allreduce_async(torch.zeros(1), name="loss")
    assert hvd.synchronize(first).tolist() == [1]
    assert hvd.synchronize(second).tolist() == [0]


@on_ranks
def test_names_are_scoped_by_kind():
    inputs = samples([hvd.size()])
    handles = [submit(mine(inputs), name="shared") for submit in ASYNC_FORMS[:5]]
    average, gathered, (exchanged, _splits), scattered, copied = map(hvd.synchronize, handles)
    assert_equal(average, reduced(inputs, hvd.Average))
    assert_equal(gathered, concatenated(inputs))
    assert_equal(exchanged, concatenated([*map(my_rows, inputs)]))
    assert_equal(scattered, my_rows(reduced(inputs, hvd.Average)))
    assert_equal(copied, inputs[0])


@on_ranks
def test_a_known_name_may_change_its_shape_dtype_and_op():
    for shape, dtype, op in [
        ([2, 3], torch.float32, hvd.Sum),
        ([3, 2], torch.float32, hvd.Sum),
        ([3, 2], torch.int32, hvd.Sum),
        ([3, 2], torch.int32, hvd.Max),
        ([2, 3], torch.float32, hvd.Sum),
    ]:
        for seed in range(3):
            inputs = samples(shape, dtype, seed)
            assert_equal(hvd.allreduce(mine(inputs), name="metric", op=op), reduced(inputs, op), f"op {op}")


@on_ranks
def test_long_and_unusual_names_stay_apart():
    names = ["x" * 5000 + "a", "x" * 5000 + "b", "größe/损失", "with space\nand newline"]
    order = sorted(names, reverse=hvd.rank() == 0)
    handles = {name: hvd.allreduce_async(torch.tensor(names.index(name)), name=name) for name in order}
    assert [hvd.synchronize(handles[name]).item() for name in names] == [0, 1, 2, 3]


@on_ranks
def test_the_runtime_keeps_the_tensor_of_a_dropped_handle():
    if hvd.rank() == 0:
        hvd.allreduce_async(torch.ones(50_000), name="dropped", op=hvd.Sum)
        gc.collect()
        # This would take over the memory of the tensor, had it been freed.
        _garbage = [torch.full([50_000], 9.0) for _ in range(4)]
    hvd.barrier()
    if hvd.rank() != 0:
        total = hvd.allreduce(torch.ones(50_000), name="dropped", op=hvd.Sum)
        assert_equal(total, torch.full([50_000], float(hvd.size())))


@on_ranks
def test_tensors_are_released_once_synchronized():
    tensor = torch.ones(4)
    result = hvd.synchronize(hvd.allreduce_async(tensor))
    references = [weakref.ref(tensor), weakref.ref(result)]
    del tensor, result
    assert [reference() for reference in references] == [None, None]


@on_ranks
def test_a_barrier_waits_for_the_slowest_rank(tmp_path):
    for slow in all_ranks():
        arrived = tmp_path / str(slow)
        if hvd.rank() == slow:
            time.sleep(0.1)
            arrived.touch()
        assert hvd.barrier() is None
        assert arrived.exists()
