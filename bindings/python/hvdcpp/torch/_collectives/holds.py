"""Keeps the memory of a pending collective from being freed.

A DLPack capsule only keeps its tensor alive. `.data =` and `set_` give that tensor another storage, and
`resize_` gives the storage other memory.
"""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from hvdcpp.torch import _compat

_ADVICE = "Leave a tensor alone until synchronize() has returned."


@dataclass
class _Pin:
    """A storage that has handed its memory to `owner`. It still points there, but cannot be resized."""

    storage: UntypedStorage
    owner: UntypedStorage
    users: int = 0


# By the storage's id, since several pending tensors may be views of one storage.
_pins: dict[int, _Pin] = {}
_lock = threading.RLock()


def _pin(storage: UntypedStorage) -> _Pin | None:
    with _lock:
        pin = _pins.get(id(storage))
        if pin is None:
            if not storage.resizable():
                return None
            pin = _pins[id(storage)] = _Pin(storage, _compat.borrowing_storage(storage))
            _compat.swap_memory(storage, pin.owner)
        pin.users += 1
        return pin


def _unpin(pin: _Pin) -> None:
    with _lock:
        pin.users -= 1
        if pin.users > 0:
            return
        if pin.storage.data_ptr() == pin.owner.data_ptr():  # share_memory_() moves even a pinned storage.
            _compat.swap_memory(pin.storage, pin.owner)
        # Last, so that an interrupt can only leak the memory.
        del _pins[id(pin.storage)]


def _exceeds_storage(tensor: Tensor) -> bool:
    end = (int(tensor.storage_offset()) + tensor.numel()) * tensor.element_size()
    return tensor.is_contiguous() and end > tensor.untyped_storage().nbytes()


class TensorHold:
    """The `Hold` on a tensor's memory."""

    _pin: _Pin | None = None
    _was_freed = _was_moved = False

    def __init__(self, tensor: Tensor, in_place: bool) -> None:
        self._tensor: Tensor | None = tensor
        self._storage = tensor.untyped_storage()
        self._address, self._start = tensor.data_ptr(), self._storage.data_ptr()
        self._in_place = in_place
        self._shape, self._strides = tensor.shape, tensor.stride()
        # On a GPU, record_stream() would silently do nothing for a pinned storage.
        if _compat.CAN_SWAP_MEMORY and tensor.is_cpu:
            self._pin = _pin(self._storage)

    def release(self) -> None:
        tensor, self._tensor = self._tensor, None
        if tensor is None:
            return
        self._was_freed = self._pin is None and self._storage.data_ptr() != self._start
        if tensor.data_ptr() != self._address:
            self._was_moved = self._in_place
        elif tensor.shape != self._shape and _exceeds_storage(tensor):
            # A resize_ that torch has refused leaves the tensor with the new shape.
            tensor.data = tensor.as_strided(self._shape, self._strides)
        self._end_pin()

    def check(self) -> None:
        if self._was_freed:
            raise ValueError(
                f"a tensor was resized while a collective was using it, so the result is undefined. {_ADVICE}"
            )
        if not self._was_moved:
            return
        self._was_moved = False
        message = (
            f"a tensor got other memory while a collective was writing to it, and lacks the result. {_ADVICE}"
        )
        if not self._is_result_reachable():
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _is_result_reachable(self) -> bool:
        """Whether another tensor or array may still show the memory that has the result."""
        storage = self._storage
        if storage.data_ptr() != self._start:
            return False
        probe = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return _compat.shares_memory(probe) or not storage.resizable()

    def _end_pin(self) -> None:
        pin, self._pin = self._pin, None
        if pin is not None:
            _unpin(pin)

    __del__ = _end_pin
