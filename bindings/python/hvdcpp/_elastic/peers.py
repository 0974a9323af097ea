"""The collectives behind a commit. They also work before `init`, as on a job of one rank."""

from __future__ import annotations

from hvdcpp import _core
from hvdcpp._core import objects
from hvdcpp._core.buffers import collectives as buffers
from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.memory import allocate


def rank() -> int:
    return _core.rank() if _core.is_initialized() else 0


def size() -> int:
    return _core.size() if _core.is_initialized() else 1


def broadcast_number(number: int, name: str) -> int:
    """Returns rank 0's number."""
    if size() == 1:
        return number
    return objects.broadcast_number(number, 0, name, _core.global_process_set)


def broadcast_bytes(data: Bytes, name: str) -> Bytes:
    """Returns rank 0's data."""
    length = broadcast_number(len(data), f"{name}.length")
    if rank() != 0:
        data = allocate(length)
    if size() > 1 and length:
        buffers.broadcast_(bytearray(data) if memoryview(data).readonly else data, 0, name)
    return data


def gather_bytes(data: bytearray, name: str) -> list[Bytes]:
    """On rank 0 the data of every rank, which must not be empty. The others get none."""
    if size() == 1:
        return [data]
    joined, lengths = buffers.alltoall(data, [len(data)] + [0] * (size() - 1), name)
    return [*objects.split_bytes(joined, lengths)] if rank() == 0 else []
