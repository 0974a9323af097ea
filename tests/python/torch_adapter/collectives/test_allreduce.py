import inspect
import pickle

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMBERS,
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

DTYPES_OF_OP = {
    "Average": NUMBERS,
    "Sum": SUMMABLE,
    "Min": [torch.bool, *INTEGERS, *FLOATS],
    "Max": [torch.bool, *INTEGERS, *FLOATS],
    "Product": SUMMABLE,
}
with_every_op = pytest.mark.parametrize("op_name", DTYPES_OF_OP)


def test_ops_have_horovods_numbers():
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == [0, 1, 2, 3, 4, 5]


@on_ranks
def test_known_values():
    tensor = torch.tensor([hvd.rank() + 1.0, -2.0])
    size = hvd.size()
    assert hvd.allreduce(tensor).tolist() == [(size + 1) / 2, -2]
    assert hvd.allreduce(tensor, op=hvd.Sum).tolist() == [size * (size + 1) / 2, -2 * size]
    assert hvd.allreduce(tensor, op=hvd.Min).tolist() == [1, -2]
    assert hvd.allreduce(tensor, op=hvd.Max).tolist() == [size, -2]
    assert hvd.allreduce(tensor, op=hvd.Product)[1] == (-2) ** size


@with_every_op
@on_ranks
def test_out_of_place_forms_leave_the_input_alone(op_name):
    op = getattr(hvd, op_name)
    for dtype in DTYPES_OF_OP[op_name]:
        inputs = samples([7, 19], dtype)
        tensor = mine(inputs)
        assert_equal(hvd.allreduce(tensor, op=op), reduced(inputs, op), "blocking")
        assert_equal(hvd.synchronize(hvd.allreduce_async(tensor, op=op)), reduced(inputs, op), "async")
        assert_equal(tensor, mine(inputs), "input")


@with_every_op
@on_ranks
def test_in_place_forms_yield_their_input(op_name):
    op = getattr(hvd, op_name)
    for dtype in DTYPES_OF_OP[op_name]:
        inputs = samples([7, 19], dtype)
        first, second = mine(inputs), mine(inputs)
        assert hvd.allreduce_(first, op=op) is first
        assert hvd.synchronize(hvd.allreduce_async_(second, op=op)) is second
        assert_all_equal([first, second], [reduced(inputs, op)] * 2)


@with_every_op
@on_ranks
def test_a_group_mixes_dtypes_and_shapes(op_name):
    op = getattr(hvd, op_name)
    shapes = [[], [0, 2], [5], [3, 11]]
    group = [samples(shape, dtype) for shape in shapes for dtype in DTYPES_OF_OP[op_name]]
    tensors, expected = [mine(inputs) for inputs in group], [reduced(inputs, op) for inputs in group]
    assert_all_equal(hvd.grouped_allreduce(tensors, op=op), expected, "blocking")
    assert_all_equal(hvd.synchronize(hvd.grouped_allreduce_async(tensors, op=op)), expected, "async")
    assert_all_equal(tensors, [mine(inputs) for inputs in group], "inputs")


@on_ranks
def test_in_place_groups_yield_their_inputs():
    group = [samples([3, 5], dtype) for dtype in NUMBERS]
    first, second = [mine(inputs) for inputs in group], [mine(inputs) for inputs in group]
    results = [*hvd.grouped_allreduce_(first), *hvd.synchronize(hvd.grouped_allreduce_async_(second))]
    assert [id(result) for result in results] == [id(tensor) for tensor in first + second]
    assert_all_equal(results, [reduced(inputs, hvd.Average) for inputs in group] * 2)


@on_ranks
def test_a_group_of_one_gives_a_sequence():
    inputs = samples([4])
    handle = hvd.grouped_allreduce_async([mine(inputs)], op=hvd.Sum)
    assert_all_equal(hvd.synchronize(handle), [reduced(inputs, hvd.Sum)])


@with_every_op
@on_ranks
def test_factors_apply_to_every_op_and_form(op_name):
    op = getattr(hvd, op_name)
    # A negative prescale turns Min into Max, so it shows whether scaling comes first.
    options = {"op": op, "prescale_factor": -0.5, "postscale_factor": 4.0}
    for dtype in FLOATS:
        inputs = samples([37], dtype)
        results = [
            hvd.allreduce(mine(inputs), **options),
            hvd.allreduce_(mine(inputs), **options),
            hvd.synchronize(hvd.allreduce_async(mine(inputs), **options)),
            hvd.synchronize(hvd.allreduce_async_(mine(inputs), **options)),
            *hvd.grouped_allreduce([mine(inputs)], **options),
            *hvd.grouped_allreduce_([mine(inputs)], **options),
            *hvd.synchronize(hvd.grouped_allreduce_async([mine(inputs)], **options)),
            *hvd.synchronize(hvd.grouped_allreduce_async_([mine(inputs)], **options)),
        ]
        assert_all_equal(results, [reduced(inputs, op, -0.5, 4.0)] * 8)


@on_ranks
def test_arguments_come_in_horovods_order():
    inputs = samples([6])
    rest = (hvd.Max, -1.0, 2.0, hvd.global_process_set)
    results = [
        hvd.allreduce(mine(inputs), None, "a", hvd.Compression.none, *rest),
        hvd.allreduce_(mine(inputs), None, "b", *rest),
        hvd.synchronize(hvd.allreduce_async(mine(inputs), None, "c", *rest)),
        hvd.synchronize(hvd.allreduce_async_(mine(inputs), None, "d", *rest)),
        *hvd.grouped_allreduce([mine(inputs)], None, "e", hvd.Compression.none, *rest),
        *hvd.grouped_allreduce_([mine(inputs)], None, "f", *rest),
        *hvd.synchronize(hvd.grouped_allreduce_async([mine(inputs)], None, "g", *rest)),
        *hvd.synchronize(hvd.grouped_allreduce_async_([mine(inputs)], None, "h", *rest)),
    ]
    assert_all_equal(results, [reduced(inputs, hvd.Max, -1.0, 2.0)] * 8)


@on_ranks
def test_the_average_flag_works_with_a_warning():
    inputs = samples([6])
    for average, op in [(True, hvd.Average), (False, hvd.Sum)]:
        with pytest.warns(DeprecationWarning, match="average") as warned:  # noqa: PT031
            result = hvd.allreduce(mine(inputs), average=average)
            hvd.allreduce_(result.clone(), average=average)
        assert [warning.filename for warning in warned] == [__file__] * 2
        assert_equal(result, reduced(inputs, op), average)


@on_ranks
def test_the_sum_of_bools_is_their_logical_or():
    flags = torch.tensor([False, hvd.rank() == 0, hvd.rank() == last_rank(), True])
    # As bytes, because a 2 would pass for True.
    assert hvd.allreduce(flags, op=hvd.Sum).view(torch.uint8).tolist() == [0, 1, 1, 1]


@on_ranks
def test_integer_sums_wrap_around():
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        limits = torch.iinfo(dtype)
        tensor = torch.tensor([limits.max if hvd.rank() == 0 else 1], dtype=dtype)
        assert hvd.allreduce(tensor, op=hvd.Sum).item() == limits.min + hvd.size() - 2, dtype


@on_ranks
def test_unsigned_integers_compare_without_a_sign():
    for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64):
        largest, one = torch.tensor([-1]).to(dtype), torch.tensor([1]).to(dtype)
        tensor = largest if hvd.rank() == 0 else one
        assert_equal(hvd.allreduce(tensor, op=hvd.Max), largest)
        assert_equal(hvd.allreduce(tensor, op=hvd.Min), one)


@on_ranks
def test_large_integers_do_not_pass_through_floats():
    values = [2**60 + 1 + 2 * rank for rank in all_ranks()]
    tensor = torch.tensor([values[hvd.rank()]])
    assert hvd.allreduce(tensor, op=hvd.Sum).item() == sum(values)
    assert hvd.allreduce(tensor, op=hvd.Average).item() == sum(values) // hvd.size()


@on_ranks
def test_infinities_and_nans_survive_an_average():
    infinity, nan = float("inf"), float("nan")
    for dtype in FLOATS:
        values = [infinity, -infinity, nan, infinity] if hvd.rank() == 0 else [1, 1, 1, -infinity]
        expected = torch.tensor([infinity, -infinity, nan, nan] * 9, dtype=dtype)
        assert_equal(hvd.allreduce(torch.tensor(values * 9, dtype=dtype)), expected)


@on_ranks
def test_complex_numbers_have_no_min_or_max():
    for dtype in COMPLEX:
        for op in (hvd.Min, hvd.Max):
            with pytest.raises((ValueError, hvd.HorovodInternalError), match="complex"):
                hvd.allreduce(mine(samples([2], dtype)), op=op)
    assert_runtime_works()


def test_the_collectives_are_plain_functions():
    for function in (hvd.allreduce, hvd.allreduce_, hvd.broadcast_async):
        assert inspect.isfunction(function)
        assert inspect.getfullargspec(function).args[0] == "tensor"
        assert pickle.loads(pickle.dumps(function)) is function
