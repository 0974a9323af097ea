"""Collectives on Python objects. They travel by cloudpickle, so lambdas and local classes do too."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch._collectives.broadcast import broadcast_
from hvdcpp.torch._collectives.gather_scatter import grouped_allgather

# Every rank holds an object and its pickle at once. Beyond this, one was more likely passed by mistake.
MAX_PICKLED_BYTES = 16 << 30

# Sent in place of a length, so that the other ranks fail too and do not wait.
_UNPICKLABLE, _TOO_LARGE = -1, -2


class _TooLargeError(ValueError):
    pass


def _too_large() -> str:
    return (
        f"is larger than the limit of {MAX_PICKLED_BYTES / 2**30:g} GiB when pickled. Send its tensors with "
        "broadcast_parameters() or allgather(), or send it in parts."
    )


class _Sink:
    """A file to pickle into, which gives up at the limit and not when the memory is full."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.data = bytearray()

    def write(self, chunk: bytes | pickle.PickleBuffer) -> None:
        view = chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else memoryview(chunk)
        if len(self.data) + view.nbytes > MAX_PICKLED_BYTES:
            raise _TooLargeError(f"{self._name}: the object {_too_large()}")
        self.data += view


def _pickled(obj: Any, name: str) -> bytearray:
    sink = _Sink(name)
    cloudpickle.dump(obj, sink)
    return sink.data


def _mark_of(failure: BaseException) -> int:
    return _TOO_LARGE if isinstance(failure, _TooLargeError) else _UNPICKLABLE


def _check_length(length: int, rank: int, name: str) -> None:
    if length == _TOO_LARGE:
        raise HorovodInternalError(f"{name}: rank {rank}'s object {_too_large()}")
    if length == _UNPICKLABLE:
        raise HorovodInternalError(f"{name}: rank {rank} could not pickle its object; its error says why.")


def _tensor_over(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _length_tensor(length: int) -> Tensor:
    return torch.tensor([length], device="cpu")


def broadcast_bytes(
    dump: Callable[[], bytes | bytearray], root_rank: int, name: str, process_set: ProcessSet
) -> bytearray:
    """What `dump` returns on the root, which alone calls it."""

    def roots(length: int) -> int:
        return int(broadcast_(_length_tensor(length), root_rank, f"{name}.length", process_set))

    if session().rank == root_rank:
        try:
            dumped = dump()
            data = dumped if isinstance(dumped, bytearray) else bytearray(dumped)
        except BaseException as failure:
            roots(_mark_of(failure))
            raise
        roots(len(data))
    else:
        length = roots(0)
        _check_length(length, root_rank, name)
        data = bytearray(length)
    broadcast_(_tensor_over(data), root_rank, f"{name}.bytes", process_set)
    return data


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's `obj`, of up to 16 GiB when pickled. What the other ranks pass is ignored."""
    label = name or "broadcast_object"
    data = broadcast_bytes(lambda: _pickled(obj, label), root_rank, label, process_set)
    return obj if session().rank == root_rank else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Return every rank's `obj`, in rank order. Each may have up to 16 GiB when pickled."""
    name = name or "allgather_object"

    def gather(length: int, data: bytearray) -> list[Tensor]:
        return grouped_allgather([_length_tensor(length), _tensor_over(data)], name)

    try:
        data = _pickled(obj, name)
    except BaseException as failure:
        gather(_mark_of(failure), bytearray(1))
        raise
    lengths, joined = gather(len(data), data)
    del data
    counts = lengths.tolist()
    for rank, length in enumerate(counts):
        _check_length(length, rank, name)
    # Without NumPy, a tensor offers pickle no buffer.
    views = ((ctypes.c_char * len(part)).from_address(part.data_ptr()) for part in joined.split(counts))
    return [pickle.loads(view) for view in views]
