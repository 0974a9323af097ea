"""NumPy arrays that every rank can compute for every rank, and the layouts that they may have."""

import numpy as np

import hvdcpp.numpy as hvd


def samples(shape, dtype="float32"):
    """An array for each rank, of small whole numbers whose sums are exact."""
    generator = np.random.default_rng(0)
    arrays = [np.asarray(generator.integers(1, 5, shape)).astype(dtype) for _ in range(hvd.size())]
    return [np.asarray(array * (1 + 2j), dtype) if array.dtype.kind == "c" else array for array in arrays]


def mine(inputs):
    return inputs[hvd.rank()].copy()


def total(inputs):
    return np.asarray(np.sum(inputs, axis=0, dtype=inputs[0].dtype))


def my_rows(array):
    return np.array_split(array, hvd.size())[hvd.rank()]


def assert_equal(actual, expected):
    assert type(actual) is np.ndarray
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)


def read_only(array):
    array.flags.writeable = False
    return array


def backwards(array):
    return array[::-1, ::-1].copy()[::-1, ::-1]


def with_gaps(array):
    return np.repeat(array, 2, axis=1)[:, ::2]


def unaligned(array):
    result = np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    assert not result.flags.aligned
    return result


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def record_field(padding):
    def layout(array):
        records = np.zeros(array.shape, [("value", array.dtype), ("padding", padding)])
        records["value"] = array
        return records["value"]

    return layout


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "Fortran order": np.asfortranarray,
    "negative strides": backwards,
    "gaps": with_gaps,
    "unaligned": unaligned,
    "byte-swapped": byte_swapped,
    "packed record": record_field("u1"),
    # For complex64 this field is aligned, yet its elements are one and a half elements apart.
    "aligned record": record_field("f4"),
    "subclass": lambda array: array.view(Subclass),
}
