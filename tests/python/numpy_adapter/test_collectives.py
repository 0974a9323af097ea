"""Every collective of hvdcpp.numpy, and the kinds of array that it takes."""

import json
import mmap
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from support.arrays import (
    LAYOUTS,
    Subclass,
    assert_equal,
    byte_swapped,
    mine,
    my_rows,
    read_only,
    samples,
    total,
)
from support.job import on_ranks

pytestmark = pytest.mark.every_backend


def check_out_of_place(given, inputs):
    assert_equal(hvd.allreduce(given, op=hvd.Sum), total(inputs))
    assert_equal(hvd.broadcast(given, 1), inputs[1])
    assert_equal(hvd.allgather(given), np.concatenate(inputs))
    assert_equal(hvd.reducescatter(given, op=hvd.Sum), my_rows(total(inputs)))
    splits = [len(part) for part in np.array_split(inputs[0], hvd.size())]
    assert_equal(hvd.alltoall(given, splits)[0], np.concatenate([*map(my_rows, inputs)]))
    np.testing.assert_array_equal(given, mine(inputs))


def check_in_place(layout, inputs):
    arrays = [layout(mine(inputs)) for _ in range(3)]
    assert hvd.allreduce_(arrays[0], op=hvd.Sum) is arrays[0]
    assert hvd.synchronize(hvd.grouped_allreduce_async_([arrays[1]], op=hvd.Sum))[0] is arrays[1]
    assert hvd.broadcast_(arrays[2], 1) is arrays[2]
    for array, expected in zip(arrays, [total(inputs), total(inputs), inputs[1]]):
        np.testing.assert_array_equal(array, expected)


@on_ranks
def test_the_ranks_import_no_torch_and_know_their_place():
    assert hvd.allgather(np.array([hvd.rank()])).tolist() == list(range(hvd.size()))
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_size()) == (hvd.rank(), hvd.size(), 1)
    assert "torch" not in sys.modules


@on_ranks
def test_every_dtype():
    for code in "bhilqBHILQefdFD":
        inputs = samples([6, 2], code)
        check_out_of_place(mine(inputs), inputs)
        check_in_place(np.copy, inputs)
    flags = np.array([hvd.rank() == 0, False, True])
    assert_equal(hvd.allreduce(flags, op=hvd.Max), np.array([True, False, True]))
    assert_equal(hvd.allgather(flags)[:3], np.array([True, False, True]))


@on_ranks
def test_ops_and_factors():
    inputs = samples([5], "float64")
    for op, reduce in [(hvd.Min, np.min), (hvd.Max, np.max), (hvd.Product, np.prod)]:
        assert_equal(hvd.allreduce(mine(inputs), op=op), reduce(inputs, axis=0))
    np.testing.assert_allclose(hvd.allreduce(mine(inputs)), np.mean(inputs, axis=0))
    np.testing.assert_allclose(hvd.reducescatter(mine(inputs)), my_rows(np.mean(inputs, axis=0)))
    factors = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 8}
    assert_equal(hvd.allreduce(mine(inputs), **factors), 4 * total(inputs))
    assert_equal(hvd.reducescatter(mine(inputs), **factors), my_rows(4 * total(inputs)))
    with pytest.warns(DeprecationWarning, match="average="):
        assert_equal(hvd.allreduce(mine(inputs), average=False), total(inputs))


@on_ranks
def test_adasum_adds_orthogonal_arrays_and_needs_a_power_of_two():
    own = np.eye(hvd.size())[hvd.rank()]
    if hvd.size() == 2:
        assert_equal(hvd.allreduce(own, op=hvd.Adasum), np.ones(2))
    else:
        with pytest.raises(NotImplementedError, match="non-power of 2 ranks"):
            hvd.allreduce(own, op=hvd.Adasum)


@on_ranks
def test_asynchronous_and_grouped_forms():
    first, second = samples([6, 2]), samples([6], "int32")

    def group():
        return [mine(first), mine(second)]

    sums, joined = [total(first), total(second)], [np.concatenate(first), np.concatenate(second)]
    singles = [
        (hvd.allreduce_async(mine(first), op=hvd.Sum), sums[0]),
        (hvd.allreduce_async_(mine(first), op=hvd.Sum), sums[0]),
        (hvd.broadcast_async(mine(first), 1), first[1]),
        (hvd.broadcast_async_(mine(first), 1), first[1]),
        (hvd.allgather_async(mine(first)), joined[0]),
        (hvd.reducescatter_async(mine(first), op=hvd.Sum), my_rows(sums[0])),
    ]
    for handle, expected in reversed(singles):
        assert_equal(hvd.synchronize(handle), expected)
        assert hvd.synchronize(handle) is None
    for results, expected in [
        (hvd.grouped_allreduce(group(), op=hvd.Sum), sums),
        (hvd.grouped_allreduce_(iter(group()), op=hvd.Sum), sums),
        (hvd.synchronize(hvd.grouped_allreduce_async(group(), op=hvd.Sum)), sums),
        (hvd.synchronize(hvd.grouped_allreduce_async_(group(), op=hvd.Sum)), sums),
        (hvd.grouped_allgather(group()), joined),
        (hvd.synchronize(hvd.grouped_allgather_async(group())), joined),
        (hvd.grouped_reducescatter(group(), op=hvd.Sum), [*map(my_rows, sums)]),
        (hvd.synchronize(hvd.grouped_reducescatter_async(group(), op=hvd.Sum)), [*map(my_rows, sums)]),
    ]:
        assert len(results) == 2
        for result, right in zip(results, expected):
            assert_equal(result, right)


@on_ranks
def test_poll_is_false_until_all_ranks_have_submitted():
    if hvd.rank() == 0:
        hvd.barrier()
    handle = hvd.allreduce_async(1, op=hvd.Sum)
    if hvd.rank() != 0:
        assert not hvd.poll(handle)
        hvd.barrier()
    assert hvd.synchronize(handle) == hvd.size()


@on_ranks
def test_alltoall_with_uneven_splits_and_with_none():
    rank, size = hvd.rank(), hvd.size()
    splits = np.arange(size)
    rows = np.repeat(np.arange(size), splits) + 10 * rank
    for output, received in [hvd.alltoall(rows, splits), hvd.synchronize(hvd.alltoall_async(rows, splits))]:
        assert_equal(output, np.repeat(10 * np.arange(size) + rank, rank))
        assert_equal(received, np.full(size, rank))
    assert_equal(hvd.alltoall(np.full(size, rank)), np.arange(size))
    with pytest.raises(ValueError, match="whole numbers of rows"):
        hvd.alltoall(rows, np.ones(size))


@pytest.mark.parametrize("name", LAYOUTS)
@on_ranks
def test_a_layout_on_all_ranks_and_on_one(name):
    for dtype in ("float32", "complex64"):
        inputs = samples([7, 3], dtype)
        for layout in (LAYOUTS[name], LAYOUTS[name] if hvd.rank() == 1 else np.copy):
            check_out_of_place(layout(mine(inputs)), inputs)
            check_in_place(layout, inputs)


@on_ranks
def test_zero_strides_empty_arrays_and_arrays_without_dimensions():
    inputs = [np.broadcast_to(array, (6, 3)) for array in samples([3])]
    check_out_of_place(inputs[hvd.rank()], inputs)
    for shape in ([0], [0, 3], [6, 0]):
        inputs = samples(shape)
        check_out_of_place(mine(inputs), inputs)
        check_in_place(np.copy, inputs)
    inputs = samples([])
    assert_equal(hvd.allreduce(mine(inputs), op=hvd.Sum), total(inputs))
    check_in_place(np.copy, inputs)


@on_ranks
def test_memory_that_the_kernel_protects_from_writes(tmp_path):
    inputs, path = samples([300_000, 2]), tmp_path / str(hvd.rank())
    mine(inputs).tofile(path)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    array = np.frombuffer(memory, "float32").reshape(-1, 2)
    check_out_of_place(array, inputs)
    assert_equal(hvd.allreduce(array, op=hvd.Sum, prescale_factor=2), 2 * total(inputs))


@on_ranks
def test_numbers_scalars_and_lists():
    size = hvd.size()
    assert_equal(hvd.allreduce(2, op=hvd.Sum), np.array(2 * size))
    assert_equal(hvd.allreduce(-1 - size if hvd.rank() == 0 else 0), np.array(-1))
    assert_equal(hvd.allreduce(hvd.rank() / 2), np.array((size - 1) / 4))
    assert_equal(hvd.allreduce(np.float16(1), op=hvd.Sum), np.array(size, "float16"))
    assert_equal(hvd.broadcast(hvd.rank() == 1, 1), np.array(True))
    assert_equal(hvd.allgather([[hvd.rank(), 1j]]), np.array([[rank, 1j] for rank in range(size)]))
    assert [result.tolist() for result in hvd.grouped_allreduce([1, (2.0,)], op=hvd.Max)] == [1, [2.0]]


def most_bytes_allocated(call, array):
    """NumPy reports its allocations to tracemalloc. The runtime's own memory is not counted."""
    tracemalloc.start()
    try:
        call(array)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on_ranks
def test_nothing_is_copied_that_need_not_be():
    array = np.ones((600, 500), "float32")
    read_only = array.view()
    read_only.flags.writeable = False
    small = array.nbytes / 10
    for view in (array, array.T, array[::-1], array[:, ::2], array.view(Subclass)):
        assert most_bytes_allocated(hvd.allreduce_, view) < small
    for view in (array, read_only, array.T, memoryview(array)):
        assert most_bytes_allocated(hvd.allgather, view) < small
        assert array.nbytes <= most_bytes_allocated(hvd.allreduce, view) < array.nbytes + small
    assert most_bytes_allocated(hvd.allgather, byte_swapped(array)) >= array.nbytes


@on_ranks
def test_a_large_input_is_read_where_it_lies_and_is_held_only_until_the_end():
    array = np.zeros(10_000)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(array, op=hvd.Sum)
        array[:] = 7  # Safe here, because the other ranks have not submitted yet.
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(array, op=hvd.Sum)
    reference = weakref.ref(array)
    del array
    assert reference() is not None
    assert hvd.synchronize(handle).tolist() == [7] * 10_000
    assert reference() is None


@on_ranks
def test_results_are_writable_and_outlive_the_runtime():
    result = hvd.allgather(np.ones(100_000))
    hvd.barrier()
    hvd.shutdown()
    result += 1
    hvd.init()
    assert_equal(result, np.full(100_000 * hvd.size(), 2.0))


@on_ranks
def test_a_number_is_one_row_of_an_allgather_and_any_rank_finds_a_flag():
    assert_equal(hvd.allgather(hvd.rank()), np.arange(hvd.size()))
    assert [hvd.any_rank(np.bool_(hvd.rank() == bad)) for bad in (0, 1, -1)] == [True, True, False]


@on_ranks
def test_an_average_of_64_bit_integers_does_not_wrap():
    for dtype, number in ((np.int64, -(2**63) + 1), (np.uint64, 2**64 - 1)):
        array = np.full(hvd.size(), number, dtype)
        assert_equal(hvd.allreduce(array), array)
        assert_equal(hvd.reducescatter(array), array[:1])


@on_ranks
def test_numpys_scalars_serve_as_ops_but_its_bools_do_not():
    assert hvd.allreduce(1, op=np.int64(hvd.Sum)) == hvd.size()
    with pytest.warns(DeprecationWarning, match="average="):
        assert hvd.allreduce(1, np.False_) == hvd.size()
    with pytest.raises(ValueError, match="op is"):
        hvd.reducescatter(np.ones(6), op=np.True_)
    for op in (hvd.Sum, np.sum):
        with pytest.raises(ValueError, match="True or False"):
            hvd.allreduce(1, op)


@on_ranks
def test_memory_that_comes_twice_in_a_group_is_summed_once():
    inputs = samples([300_000])
    array = mine(inputs)
    hvd.grouped_allreduce_([array[:200_000], array[::-1], array[100_000:]], op=hvd.Sum)
    assert_equal(array, total(inputs))


@on_ranks
def test_a_pending_array_cannot_be_resized():
    array = np.ones(4)
    handle = hvd.allreduce_async_(array[1:], op=hvd.Sum)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1000, refcheck=False)
    hvd.synchronize(handle)
    array.resize(5, refcheck=False)
    assert array.tolist() == [1, *[hvd.size()] * 3, 0]


REFUSALS = [
    ("read-only", lambda: hvd.allreduce_(read_only(np.ones(2)))),
    ("read-only", lambda: hvd.broadcast_(read_only(np.ones(2)), 0)),
    ("read-only", lambda: hvd.allreduce_async_(read_only(byte_swapped(np.ones(2))))),
    ("read-only", lambda: hvd.grouped_allreduce_([read_only(byte_swapped(np.ones(2)).view(Subclass))])),
    ("cannot write a result into this list", lambda: hvd.allreduce_([1.0])),
    ("cannot write a result into this float64", lambda: hvd.allreduce_(np.float64(1))),
    ("whose dtype is <U1.*broadcast_object", lambda: hvd.allgather(np.array(["a"]))),
    ("NoneType, whose dtype is object", lambda: hvd.allreduce(None)),
    ("whose dtype is object", lambda: hvd.allreduce(2**80)),
    ("whose dtype is datetime64", lambda: hvd.broadcast(np.zeros(1, "M8[s]"), 0)),
    ("whose dtype is float128", lambda: hvd.allreduce(np.ones(1, np.longdouble))),
    ("whose dtype is .*'a'", lambda: hvd.allgather(np.zeros(1, [("a", "f4")]))),
    ("masked array", lambda: hvd.allreduce(np.ma.array([1.0], mask=[True]))),
    ("scalar", lambda: hvd.reducescatter(1)),
    ("name must be a string", lambda: hvd.allreduce(1, name=3)),
    ("invalid root rank", lambda: hvd.broadcast(1, -1)),
]


@on_ranks
def test_a_local_mistake_is_refused_and_the_job_goes_on():
    for fragment, call in REFUSALS if hvd.rank() == 0 else []:
        with pytest.raises(ValueError, match=fragment):
            call()
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()


@on_ranks
def test_ranks_that_disagree_all_get_the_error():
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched ALLREDUCE tensor shapes"):
        hvd.allreduce(np.ones(1 + hvd.rank()))


@on_ranks
def test_compression():
    array = np.full(hvd.size(), 1 + 2**-12)
    fp16 = {"compression": hvd.Compression.fp16, "op": hvd.Sum}
    assert_equal(hvd.allreduce(array, **fp16), np.full(hvd.size(), float(hvd.size())))
    assert_equal(hvd.reducescatter(array, **fp16), np.full(1, float(hvd.size())))
    assert_equal(hvd.grouped_allreduce([[4097]], **fp16)[0], np.array([4097 * hvd.size()]))


@on_ranks
def test_process_sets():
    last = hvd.size() - 1
    others = hvd.add_process_set(range(1, hvd.size()))
    if others.included():
        assert hvd.allgather([hvd.rank()], process_set=others).tolist() == others.ranks
        assert hvd.broadcast_object({"from": hvd.rank()}, last, process_set=others) == {"from": last}
    else:
        with pytest.raises(ValueError, match="not a member"):
            hvd.allreduce(1, process_set=others)
    assert hvd.remove_process_set(others)


@on_ranks
def test_objects():
    rank = hvd.rank()
    gathered = hvd.allgather_object({"array": np.arange(rank), "function": lambda: rank})
    assert [(len(own["array"]), own["function"]()) for own in gathered] == [(r, r) for r in range(hvd.size())]
    assert_equal(hvd.broadcast_object(np.full(2**18, rank), 1), np.full(2**18, 1))


@on_ranks
def test_join_and_the_timeline(tmp_path):
    hvd.start_timeline(tmp_path / "trace.json")
    hvd.barrier()
    if hvd.rank() != 0:
        assert hvd.allreduce(1, name="batches", op=hvd.Sum) == hvd.size() - 1
    assert hvd.join() != 0
    hvd.stop_timeline()
    if hvd.rank() == 0:
        assert "batches" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


@on_ranks
def test_an_empty_result_has_the_byte_order_of_the_machine_too():
    assert hvd.allreduce(byte_swapped(np.zeros(0))).dtype.isnative
