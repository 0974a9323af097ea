"""Collectives on Python objects. They travel by cloudpickle, so lambdas and local classes do too."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from hvdcpp._native import HorovodInternalError
from hvdcpp._process_sets import ProcessSet, global_process_set
from hvdcpp._runtime import session
from hvdcpp.torch._broadcast import broadcast_
from hvdcpp.torch._gather_scatter import grouped_allgather

# Sent in place of a length, so that the other ranks fail too and do not wait.
_UNPICKLABLE = -1


def _tensor_over(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _length_of(data: bytearray | None) -> Tensor:
    return torch.tensor([_UNPICKLABLE if data is None else len(data)], device="cpu")


def broadcast_bytes(
    dump: Callable[[], bytes], root_rank: int, name: str, process_set: ProcessSet
) -> bytearray:
    """What `dump` returns on the root, which alone calls it."""
    data = None
    try:
        if session().rank == root_rank:
            data = bytearray(dump())
    finally:
        length = int(broadcast_(_length_of(data), root_rank, f"{name}.length", process_set))
    if length == _UNPICKLABLE:
        raise HorovodInternalError(
            f"{name}: rank {root_rank} could not pickle the object; its error says why."
        )
    data = bytearray(length) if data is None else data
    broadcast_(_tensor_over(data), root_rank, f"{name}.bytes", process_set)
    return data


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's `obj`. What the other ranks pass is ignored."""
    data = broadcast_bytes(lambda: cloudpickle.dumps(obj), root_rank, name or "broadcast_object", process_set)
    return obj if session().rank == root_rank else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Return every rank's `obj`, in rank order."""
    name = name or "allgather_object"
    data = None
    try:
        data = bytearray(cloudpickle.dumps(obj))
    finally:
        lengths, joined = grouped_allgather([_length_of(data), _tensor_over(data or bytearray(1))], name)
    counts = lengths.tolist()
    if _UNPICKLABLE in counts:
        raise HorovodInternalError(
            f"{name}: rank {counts.index(_UNPICKLABLE)} could not pickle its object; its error says why."
        )
    objects = []
    for part in joined.split(counts):
        pickled = bytearray(len(part))
        _tensor_over(pickled).copy_(part)
        objects.append(pickle.loads(pickled))
    return objects
