"""Collectives on Python objects. They travel by cloudpickle, so lambdas and local classes do too."""

from __future__ import annotations

import itertools
import pickle
from array import array
from collections.abc import Callable
from typing import Any, TypeVar, overload

import cloudpickle

from hvdcpp._core.buffers import collectives as buffers
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import HorovodInternalError

_T = TypeVar("_T")

# Every rank holds an object and its pickle at once. A larger one was probably passed by mistake.
MAX_PICKLED_BYTES = 16 << 30

# Sent in place of a length, so that the other ranks fail too and do not wait.
_UNPICKLABLE, _TOO_LARGE = -1, -2


class _TooLargeError(ValueError):
    pass


def _too_large() -> str:
    return (
        f"is larger than the limit of {MAX_PICKLED_BYTES / 2**30:g} GiB when pickled. Send its arrays with "
        "broadcast() or allgather(), or send it in parts."
    )


class _Sink:
    """A file to pickle into, which raises at the limit, before the memory is full."""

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


def _code_of(failure: BaseException) -> int:
    return _TOO_LARGE if isinstance(failure, _TooLargeError) else _UNPICKLABLE


def _check_length(length: int, rank: int, name: str) -> None:
    if length == _TOO_LARGE:
        raise HorovodInternalError(f"{name}: rank {rank}'s object {_too_large()}")
    if length == _UNPICKLABLE:
        raise HorovodInternalError(f"{name}: rank {rank} could not pickle its object; its error says why.")


def broadcast_number(number: int, root_rank: int, name: str, process_set: ProcessSet) -> int:
    """The root's `number`."""
    holder = array("q", [number])
    buffers.broadcast_(holder, root_rank, name, process_set)
    return holder[0]


def split_bytes(joined: memoryview, lengths: list[int]) -> list[memoryview]:
    """Cuts what a collective has joined back into the ranks' parts, with no copy."""
    ends = list(itertools.accumulate(lengths))
    return [joined[start:end] for start, end in zip([0, *ends], ends)]


def broadcast_bytes(
    dump: Callable[[], bytes | bytearray], root_rank: int, name: str, process_set: ProcessSet
) -> bytearray:
    """What `dump` returns on the root, which alone calls it."""

    def share_length(length: int) -> int:
        return broadcast_number(length, root_rank, f"{name}.length", process_set)

    if session().rank == root_rank:
        try:
            dumped = dump()
            data = dumped if isinstance(dumped, bytearray) else bytearray(dumped)
        except BaseException as failure:
            share_length(_code_of(failure))
            raise
        share_length(len(data))
    else:
        length = share_length(0)
        _check_length(length, root_rank, name)
        data = bytearray(length)
    buffers.broadcast_(data, root_rank, f"{name}.bytes", process_set)
    return data


@overload
def broadcast_object(
    obj: None, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = ...
) -> Any: ...


@overload
def broadcast_object(
    obj: _T, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = ...
) -> _T: ...


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the Python object `obj` of `root_rank` on every rank. What the others pass is ignored.

    The object is sent by cloudpickle, and may have 16 GiB when pickled. A larger one is an error on all
    ranks.
    """
    label = name or "broadcast_object"
    data = broadcast_bytes(lambda: _pickled(obj, label), root_rank, label, process_set)
    return obj if session().rank == root_rank else pickle.loads(data)


def allgather_object(obj: _T, name: str | None = None) -> list[_T]:
    """Return a list of every rank's Python object `obj`, in rank order.

    Each object may have 16 GiB when pickled. A larger one is an error on all ranks.
    """
    return gather_objects(obj, name, global_process_set)


def gather_objects(obj: _T, name: str | None, process_set: ProcessSet) -> list[_T]:
    """`allgather_object` among the members of a set."""
    name = name or "allgather_object"

    def gather(length: int, data: bytearray) -> list[Any]:
        return buffers.grouped_allgather([array("q", [length]), data], name, process_set)

    try:
        data = _pickled(obj, name)
    except BaseException as failure:
        gather(_code_of(failure), bytearray(1))
        raise
    lengths, joined = gather(len(data), data)
    del data
    counts = lengths.tolist()
    for rank, length in zip(process_set.ranks, counts):
        _check_length(length, rank, name)
    return [pickle.loads(part) for part in split_bytes(joined, counts)]
