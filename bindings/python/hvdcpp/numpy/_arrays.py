"""The array functions that the framework-neutral core needs for NumPy."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdcpp._core.collectives import Collectives, has_repeats

if TYPE_CHECKING:
    Array = np.ndarray[Any, np.dtype[Any]]
else:
    Array = np.ndarray  # Before NumPy 1.22 it takes no subscript.

# Booleans, the signed and the unsigned integers, three sizes of float and two of complex.
_TYPE_CODES = frozenset("?" + "bhilq" + "BHILQ" + "efd" + "FD")


def as_array(given: Any) -> Array:
    """`given` as a plain ndarray, over the same memory where NumPy can do that."""
    if type(given) is not np.ndarray and isinstance(given, np.ndarray) and np.ma.isMaskedArray(given):
        raise ValueError("hvdcpp.numpy would lose the mask of a masked array. Pass array.filled(value).")
    array = np.asarray(given)
    if array.dtype.char not in _TYPE_CODES:
        raise ValueError(
            f"hvdcpp.numpy cannot send this {type(given).__name__}, whose dtype is {array.dtype}. Cast it to "
            "bool, an integer, float16, float32, float64, complex64 or complex128, or send it with "
            "broadcast_object() or allgather_object()."
        )
    return array


def _is_addressable(array: Array) -> bool:
    has_whole_strides = all(stride % array.itemsize == 0 for stride in array.strides)
    return bool(array.dtype.isnative and array.flags.aligned and has_whole_strides)


class _ArrayHold:
    """`resize(refcheck=False)` frees even exported memory, but refuses an array with a weak reference."""

    def __init__(self, array: Array) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        self._owner: weakref.ref[Array] | None = weakref.ref(array)

    def release(self) -> None:
        self._owner = None

    def check(self) -> None:
        """NumPy has raised where the array was to be resized."""


class ArrayCollectives(Collectives[Array]):
    """The collectives on NumPy arrays. The base class documents these methods."""

    @staticmethod
    def export(array: Any, reduces: bool) -> Any:
        # Unlike DLPack, the buffer protocol takes read-only arrays and booleans on every version of NumPy.
        return array if type(array) is np.ndarray and array.dtype.char in _TYPE_CODES else None

    @staticmethod
    def convert(given: Any, in_place: bool, op: int | None, is_scaled: bool) -> Array:
        if in_place and not isinstance(given, np.ndarray):
            raise ValueError(
                f"hvdcpp.numpy cannot write a result into this {type(given).__name__}. Pass an ndarray, or "
                "call the form without the trailing underscore, which returns a new array."
            )
        array = as_array(given)
        # The runtime refuses to write into a read-only array, and a writable copy would hide that.
        if _is_addressable(array) or (in_place and not array.flags.writeable):
            return array
        return array.astype(array.dtype.newbyteorder("="))

    @staticmethod
    def allocate(like: Array) -> tuple[Array, Any]:
        result = np.empty_like(like)
        return result, result

    @staticmethod
    def adopt(memory: Any, like: Array) -> Array:
        return np.asarray(memory)

    @staticmethod
    def check_output(output: Any, like: Any) -> None:
        if not isinstance(output, np.ndarray):
            raise ValueError(
                f"hvdcpp.numpy cannot write a result into this {type(output).__name__}. Pass an ndarray."
            )
        if not as_array(output).flags.writeable:
            raise ValueError(
                "hvdcpp.numpy cannot write a result into a read-only array. Pass a writable copy."
            )
        if 0 in output.strides and has_repeats(output.shape, output.strides):
            raise ValueError(
                "hvdcpp.numpy cannot write a result into an array with a zero stride, whose elements share "
                "memory. Pass a copy."
            )

    @staticmethod
    def copy_back(given: Array, converted: Array) -> None:
        # For a subclass of ndarray the two are the same memory, and NumPy then copies nothing.
        np.copyto(np.asarray(given), converted)

    @staticmethod
    def hold(array: Array, in_place: bool) -> _ArrayHold:
        return _ArrayHold(array)

    def describe(self, array: Array) -> str:
        return f"{array.dtype.name} {list(array.shape)}"

    def splits_from_list(self, counts: list[int], splits: object) -> Array:
        return np.array(counts, dtype=np.int64)


collectives = ArrayCollectives()
