"""Gathers objects that hold large tensors on one rank. No other rank receives anything."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor

from hvdcpp._core import ProcessSet
from hvdcpp._core.buffers import collectives as buffers
from hvdcpp._core.objects import split_bytes
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch._collectives import Max, allreduce_

T = TypeVar("T")


def gather_objects(
    objects: Iterator[T], count: int, root: int, name: str, process_set: ProcessSet, near: Iterable[Tensor]
) -> Iterator[T]:
    """Yields all members' objects on the root, and none elsewhere. Tensors land on the devices of `near`.

    Each member sends one of its `count` objects at a time, so that little memory is needed for the pickles.
    """
    devices = {tensor.device.type: tensor.device for tensor in near}

    def place(storage: Any, location: str) -> Any:
        device = devices.get(location.partition(":")[0], location)
        return torch.serialization.default_restore_location(storage, str(device))

    def highest(number: int) -> int:
        return int(
            allreduce_(torch.tensor([number], device="cpu"), name=name, op=Max, process_set=process_set)
        )

    failure = None
    for index in range(highest(count)):
        file = io.BytesIO()
        if index < count and failure is None:
            try:
                torch.save(next(objects), file, pickle_module=cloudpickle)
            except Exception as error:  # The others must not be left waiting.
                failure, file = error, io.BytesIO()
        splits = [file.tell() if member == root else 0 for member in process_set.ranks]
        joined, lengths = buffers.alltoall(file.getbuffer(), splits, name, process_set)
        for part in filter(len, split_bytes(joined, lengths)):
            yield torch.load(io.BytesIO(part), map_location=place, weights_only=False)
    if highest(failure is not None):
        raise failure or HorovodInternalError(
            f"{name}: another rank could not pickle its part. See its error."
        )
