"""The collectives on MXNet's arrays. The core's own tests cover every op and dtype."""

import warnings
from unittest import mock

import numpy as np
import pytest

from support.job import on_ranks

pytestmark = pytest.mark.oldest


def values(array):
    return array.asnumpy().tolist()


@on_ranks
def test_each_collective_takes_horovods_arguments_by_position():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    rank, everyone = hvd.rank(), hvd.global_process_set
    own = mx.nd.array([1, 2]) + 2 * rank
    assert values(hvd.allreduce(own)) == [2, 3]
    assert values(hvd.allreduce(own, None, "a", 0, 2.0, 3.0, everyone, hvd.Max)) == [18, 24]
    assert values(hvd.grouped_allreduce([own], None, "b", 0, 2.0, 3.0, everyone, hvd.Sum)[0]) == [24, 36]
    assert values(hvd.broadcast(own, 1, "c", 0, everyone)) == [3, 4]
    assert values(hvd.allgather(own[: rank + 1], "d", 0, everyone)) == [1, 3, 4]
    assert [*map(values, hvd.grouped_allgather([own, -own]))] == [[1, 2, 3, 4], [-1, -2, -3, -4]]
    assert values(hvd.alltoall(own)) == [[1, 3], [2, 4]][rank]
    output, received = hvd.alltoall(own, mx.nd.array([2, 0], dtype="int32"), "e", 0, everyone)
    assert (values(output), values(received)) == [([1, 2, 3, 4], [2, 2]), ([], [0, 0])][rank]
    assert values(hvd.reducescatter(own, hvd.Sum, "f", 0, everyone, 2.0, 3.0)) == [[24], [36]][rank]
    assert values(hvd.grouped_reducescatter([own])[0]) == [[2], [3]][rank]
    assert (hvd.broadcast_object(rank, 1), hvd.allgather_object(rank)) == (1, [0, 1])
    assert values(own) == [1 + 2 * rank, 2 + 2 * rank]
    alone = [hvd.add_process_set([member]) for member in range(2)][rank]
    assert values(hvd.allgather(own, process_set=alone)) == values(own)


@on_ranks
def test_results_keep_the_dtype_the_shape_and_the_class():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    for dtype in ("bool", "int8", "uint8", "int32", "int64", "float16", "float64"):
        result = hvd.allgather(mx.nd.array([hvd.rank()], mx.cpu(1), dtype))
        assert (result.dtype, result.context, values(result)) == (np.dtype(dtype), mx.cpu(1), [0, 1])
    for shape in [(), (0, 3), (2, 1)]:
        with mx.np_shape(True):
            result = hvd.allreduce(mx.np.ones(shape), op=hvd.Sum)
            assert (type(result), result.shape) == (mx.np.ndarray, shape)
            assert (result.asnumpy() == 2).all()


@on_ranks
def test_an_in_place_call_waits_for_the_operators_that_read_or_write_its_array():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    slow = mx.nd.ones((256, 256))
    for _ in range(20):
        slow = mx.nd.dot(slow, slow) / 256
    written, read = slow * (hvd.rank() + 1), mx.nd.ones((256, 256)) * hvd.rank()
    before = slow * read
    assert hvd.broadcast_(read, 1) is read
    assert hvd.allreduce_(written, op=hvd.Sum) is written
    assert [np.unique(each.asnumpy()).tolist() for each in (written, read, before)] == [
        [3],
        [1],
        [hvd.rank()],
    ]


@on_ranks
def test_sparse_arrays_and_those_in_onednns_layout_are_reduced():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    sparse = mx.nd.array(np.eye(3)[hvd.rank()][:, None]).tostype("row_sparse")
    hvd.allreduce_(sparse, op=hvd.Sum)
    assert (values(sparse), values(sparse.indices)) == ([[1], [1], [0]], [0, 1])

    mx.random.seed(0)
    images, kernels = mx.nd.random.normal(shape=(2, 32, 8, 8)), mx.nd.random.normal(shape=(32, 32, 3, 3))
    first, second = (
        mx.nd.Convolution(images, kernels, kernel=(3, 3), num_filter=32, no_bias=True) for _ in "12"
    )
    np.testing.assert_array_equal(hvd.allreduce(first, op=hvd.Sum).asnumpy(), 2 * second.asnumpy())


@on_ranks
def test_a_queued_convolution_does_not_reorder_kernels_that_are_being_sent():
    import mxnet as mx

    from hvdcpp.mxnet._arrays import on_host

    expected = np.arange(32 * 32 * 9, dtype=np.float32).reshape(32, 32, 3, 3)
    kernels, slow = mx.nd.array(expected), mx.nd.ones((512, 512))
    for _ in range(20):
        slow = mx.nd.dot(slow, slow) / 512
    mx.nd.Convolution(slow.reshape(8, 32, 32, 32), kernels, kernel=(3, 3), num_filter=32, no_bias=True)
    sent = on_host(kernels)
    mx.nd.waitall()  # As while a collective waits for another rank.
    np.testing.assert_array_equal(sent, expected)


@on_ranks
def test_arrays_that_pass_for_a_gpus_go_through_the_host_with_one_warning():
    import mxnet as mx

    import hvdcpp.mxnet as hvd
    from hvdcpp.mxnet import _arrays

    _arrays._warn_of_detour.cache_clear()
    own = mx.nd.array([hvd.rank()])
    with (
        mock.patch.object(_arrays, "_is_on_gpu", return_value=True),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        assert values(hvd.allgather(own)) == [0, 1]
        hvd.grouped_allreduce_([own])
    assert values(own) == [0.5]
    assert ["through host memory" in str(warning.message) for warning in seen] == [True]
