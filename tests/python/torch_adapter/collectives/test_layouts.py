"""Tensors whose memory is not simply their values in order, and sizes around the chunks of a backend."""

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    MOVABLE,
    SUMMABLE,
    assert_all_equal,
    assert_equal,
    concatenated,
    last_rank,
    mine,
    my_rows,
    reduced,
    samples,
)

SHAPE = [6, 3, 4, 5]


def transposed(tensor):
    return tensor.transpose(0, 3).contiguous().transpose(0, 3)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 1]


def unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def conjugate_view(tensor):
    return tensor.conj_physical().conj()


def negative_view(tensor):
    return torch.complex(tensor, -tensor).conj().imag


def dense_negative_view(tensor):
    return torch._neg_view(-tensor)


# Each gives the values of its argument in another layout.
with_every_layout = pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        pytest.param(layout, dtype, id=layout.__name__)
        for layout, dtype in [
            (transposed, torch.float32),
            (channels_last, torch.float32),
            (with_gaps, torch.int16),
            (unaligned, torch.float16),
            (conjugate_view, torch.complex64),
            (negative_view, torch.float32),
            (dense_negative_view, torch.float32),
        ]
    ],
)


def check_out_of_place(tensor, inputs):
    total, root = reduced(inputs, hvd.Sum), last_rank()
    assert_equal(hvd.allreduce(tensor, op=hvd.Sum), total, "allreduce")
    assert_all_equal(hvd.grouped_allreduce([tensor, tensor], op=hvd.Sum), [total, total], "group")
    assert_equal(hvd.broadcast(tensor, root), inputs[root], "broadcast")
    assert_equal(hvd.allgather(tensor), concatenated(inputs), "allgather")
    assert_equal(hvd.reducescatter(tensor, op=hvd.Sum), my_rows(total), "reducescatter")
    splits = [len(part) for part in tensor.tensor_split(hvd.size())]
    assert_equal(hvd.alltoall(tensor, splits)[0], concatenated([*map(my_rows, inputs)]), "alltoall")
    assert_equal(tensor, mine(inputs), "input")


def check_in_place(layout, inputs):
    total, root = reduced(inputs, hvd.Sum), last_rank()
    tensors = [layout(mine(inputs)) for _ in range(4)]
    places = [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
    hvd.allreduce_(tensors[0], op=hvd.Sum)
    hvd.synchronize(hvd.allreduce_async_(tensors[1], op=hvd.Sum))
    hvd.grouped_allreduce_([tensors[2]], op=hvd.Sum)
    hvd.broadcast_(tensors[3], root)
    assert_all_equal(tensors, [total, total, total, inputs[root]], "in place")
    assert [(tensor.data_ptr(), tensor.stride()) for tensor in tensors] == places


@with_every_layout
@on_ranks
def test_all_ranks_hold_the_layout(layout, dtype):
    inputs = samples(SHAPE, dtype)
    check_out_of_place(layout(mine(inputs)), inputs)
    check_in_place(layout, inputs)


@with_every_layout
@on_ranks
def test_one_rank_alone_holds_the_layout(layout, dtype):
    inputs = samples(SHAPE, dtype)
    for odd_rank in (0, last_rank()):
        my_layout = layout if hvd.rank() == odd_rank else torch.clone
        check_out_of_place(my_layout(mine(inputs)), inputs)
        check_in_place(my_layout, inputs)


@on_ranks
def test_a_known_name_may_change_its_memory_format():
    inputs = samples(SHAPE)
    mixed = channels_last if hvd.rank() == 0 else transposed
    for turn, layout in enumerate([channels_last, channels_last, mixed, mixed, torch.clone, channels_last]):
        result = hvd.allreduce_(layout(mine(inputs)), name="weight", op=hvd.Sum)
        assert_equal(result, reduced(inputs, hvd.Sum), f"turn {turn}")


@on_ranks
def test_expanded_tensors():
    inputs = [tensor.expand(SHAPE) for tensor in samples([1, 3, 1, 5])]
    check_out_of_place(inputs[hvd.rank()], [tensor.contiguous() for tensor in inputs])


@on_ranks
def test_writing_to_a_view_leaves_the_rest_of_its_base_alone():
    inputs = samples([6, 8])
    for part in [(slice(2, 4),), (slice(None), slice(1, 7, 2)), (3, 5)]:
        base, expected = mine(inputs), mine(inputs)
        expected[part] = reduced(inputs, hvd.Sum)[part]
        hvd.allreduce_(base[part], op=hvd.Sum)
        assert_equal(base, expected, part)


@on_ranks
def test_empty_tensors():
    for shape in ([0], [0, 3], [6, 0]):
        inputs = samples(shape)
        check_out_of_place(mine(inputs), inputs)
        check_in_place(torch.clone, inputs)


@on_ranks
def test_tensors_without_dimensions():
    for dtype in SUMMABLE:
        inputs = samples([], dtype)
        assert_equal(hvd.allreduce(mine(inputs), op=hvd.Sum), reduced(inputs, hvd.Sum))
        check_in_place(torch.clone, inputs)
    for dtype in MOVABLE:
        inputs = samples([], dtype)
        assert_equal(hvd.broadcast(mine(inputs), 1), inputs[1])


@on_ranks
def test_every_short_length():
    for dtype in (torch.uint8, torch.bfloat16, torch.float32):
        for length in range(1, 70):
            inputs = samples([length], dtype, seed=length)
            assert_equal(hvd.allreduce(mine(inputs), op=hvd.Sum), reduced(inputs, hvd.Sum))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@on_ranks
def test_sizes_around_powers_of_two(dtype):
    for size in (2**exponent for exponent in (8, 10, 12, 14, 15, 16, 17, 18, 19)):
        for extra in (-1, 0, 1):
            inputs = samples([size // dtype.itemsize + extra], dtype, seed=size + extra)
            check_out_of_place(mine(inputs), inputs)
            check_in_place(torch.clone, inputs)


@on_ranks
def test_several_mebibytes():
    inputs = samples([5 * 2**20 // 4 + 3])
    check_out_of_place(mine(inputs), inputs)
    check_in_place(torch.clone, inputs)


@on_ranks
def test_the_tensors_of_a_group_straddle_chunks():
    lengths = [1, 16383, 2, 0, 16385, 40001, 3, 65536, 5]
    group = [samples([length], seed=length) for length in lengths]
    tensors, totals = [mine(inputs) for inputs in group], [reduced(inputs, hvd.Sum) for inputs in group]
    assert_all_equal(hvd.grouped_allreduce(tensors, op=hvd.Sum), totals, "allreduce")
    assert_all_equal(hvd.grouped_reducescatter(tensors, op=hvd.Sum), [*map(my_rows, totals)], "reducescatter")
    assert_all_equal(hvd.grouped_allgather(tensors), [*map(concatenated, group)], "allgather")
