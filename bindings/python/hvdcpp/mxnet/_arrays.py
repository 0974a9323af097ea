"""Passes MXNet's arrays to hvdcpp.numpy and back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from hvdcpp.numpy._arrays import Array


def _is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.ctx.device_type == "gpu")


@functools.cache
def _warn_of_detour() -> None:
    warnings.warn(
        "hvdcpp.mxnet copies GPU arrays through host memory, which is slower than NCCL, because MXNet does "
        "not share its CUDA stream.",
        stacklevel=1,
    )


def _needs_copy(tensor: Any) -> bool:
    return _is_on_gpu(tensor) or tensor.stype != "default" or tensor.size == 0


def on_host(tensor: Any) -> Array:
    """The values of `tensor`, once they are computed. If possible a view, which `tensor` must outlive."""
    if not isinstance(tensor, mx.nd.NDArray):
        raise ValueError(
            f"hvdcpp.mxnet takes an NDArray, not a {type(tensor).__name__}. Convert it with mx.nd.array(), "
            "or send it with broadcast_object() or allgather_object()."
        )
    if _is_on_gpu(tensor):
        _warn_of_detour()
    if _needs_copy(tensor):
        return np.asarray(tensor.asnumpy())
    # Queued operators may still read the array, and a convolution then changes its layout in place.
    check_call(_LIB.MXNDArrayWaitToWrite(tensor.handle))
    # Unlike DLPack, this also takes an array that a convolution has left in oneDNN's layout.
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(tensor.handle, ctypes.byref(address)))
    memory = ctypes.cast(
        address, ctypes.POINTER(ctypes.c_char * (tensor.size * np.dtype(tensor.dtype).itemsize))
    )
    return np.ndarray(tensor.shape, tensor.dtype, memory.contents)


def from_host(values: Array, like: Any) -> Any:
    """A new dense array with these values, of the class and on the device of `like`."""
    # Otherwise MXNet reads a shape with a zero, or with no dimensions, as unknown.
    with mx.np_shape(True):
        result = mx.nd.array(values, like.ctx, values.dtype)
    return result.as_np_ndarray() if isinstance(like, mx.np.ndarray) else result


@contextlib.contextmanager
def overwriting(tensors: Sequence[Any]) -> Iterator[list[Array]]:
    """Yields NumPy arrays whose values become those of `tensors`."""
    arrays = [on_host(tensor) for tensor in tensors]
    yield arrays
    for tensor, values in zip(tensors, arrays):
        if _needs_copy(tensor) and values.size:
            from_host(values, tensor).copyto(tensor)
