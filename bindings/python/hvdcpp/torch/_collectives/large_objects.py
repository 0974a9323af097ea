"""Broadcasts an object that holds large tensors. The tensors travel beside the pickle, with no copy."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import cloudpickle
import torch
from torch import Tensor

from hvdcpp._core import ProcessSet
from hvdcpp._core.objects import broadcast_bytes
from hvdcpp._core.session import session
from hvdcpp._native import BROADCAST, IN_PLACE, WAIT
from hvdcpp.torch._collectives.tensors import submit

T = TypeVar("T")


class _TensorCollectingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles everything but dense tensors, which it collects."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, obj: object) -> object:
        if type(obj) is not Tensor or obj.layout != torch.strided or obj.is_quantized:
            return None
        self._tensors.append(obj)
        strides = torch.empty_like(obj, device="meta").stride()
        return tuple(obj.shape), strides, obj.dtype, obj.device.type


class _TensorAllocatingUnpickler(pickle.Unpickler):
    """Unpickles that, and makes a new, empty tensor for each one that was left out."""

    def __init__(self, data: bytearray, tensors: list[Tensor], devices: dict[str, torch.device]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._devices = devices

    def persistent_load(self, pid: Any) -> Tensor:
        shape, strides, dtype, device_type = pid
        device = self._devices.get(device_type, device_type)
        self._tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        return self._tensors[-1]


def broadcast_large_object(
    make: Callable[[], T], root_rank: int, name: str, process_set: ProcessSet, near: Iterable[Tensor]
) -> T | None:
    """A copy of what `make` returns on the root; None there. Tensors land on the devices of `near`."""
    tensors: list[Tensor] = []

    def dump() -> bytes:
        file = io.BytesIO()
        _TensorCollectingPickler(file, tensors).dump(make())
        return file.getvalue()

    data = broadcast_bytes(dump, root_rank, name, process_set)
    copy = None
    if session().rank != root_rank:
        copy = cast(
            T, _TensorAllocatingUnpickler(data, tensors, {t.device.type: t.device for t in near}).load()
        )
    submit(WAIT | IN_PLACE, BROADCAST, tensors, name, process_set, root=root_rank)
    return copy
