"""Objects as bytes: a pickle, and beside it the memory of tensors and arrays, which is copied only once."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from typing import Any, Protocol

from hvdcpp._elastic import layout

_PROTOCOL = 5


class Blob(Protocol):
    @property
    def length(self) -> int: ...

    def copy_to(self, target: memoryview) -> None: ...


class _BufferBlob:
    def __init__(self, view: memoryview) -> None:
        self._view = view
        self.length = len(view)

    def copy_to(self, target: memoryview) -> None:
        target[:] = self._view


class Outline:
    """An object that has been pickled, but whose tensors and arrays have not been read yet."""

    def __init__(self, value: object) -> None:
        try:
            self._blobs = _take_apart(value, pickle.Pickler)
        except (pickle.PicklingError, AttributeError):
            # Only second, for lambdas and local classes: it would store a copy of the script's classes too.
            import cloudpickle

            self._blobs = _take_apart(value, cloudpickle.Pickler)
        self._table = layout.table([blob.length for blob in self._blobs])
        self.length = len(self._table) + sum(layout.aligned(blob.length) for blob in self._blobs)

    def write(self, target: memoryview) -> None:
        offset = len(self._table)
        target[:offset] = self._table
        for blob in self._blobs:
            end, following = offset + blob.length, offset + layout.aligned(blob.length)
            blob.copy_to(target[offset:end])
            target[end:following] = bytes(following - end)
            offset = following


def pack(value: object) -> bytearray:
    outline = Outline(value)
    packed = bytearray(outline.length)
    outline.write(memoryview(packed))
    return packed


def unpack(packed: layout.Bytes) -> Any:
    """The result shares no memory with `packed`."""
    return _Unpickler(layout.split(packed)).load()


def unpack_in_place(packed: layout.Bytes) -> Any:
    """For a result that is only read, and soon dropped: its host tensors are views of `packed`."""
    return _Unpickler(layout.split(packed), lends_items=True).load()


def _take_apart(value: object, pickler_class: Any) -> list[Blob]:
    collector = _Collector()
    file = io.BytesIO()
    _with_collector(pickler_class)(file, collector).dump(value)
    return [_BufferBlob(file.getbuffer()), *collector.blobs]


@functools.cache
def _with_collector(pickler_class: Any) -> Any:
    class CollectingPickler(pickler_class):  # type: ignore[misc]
        def __init__(self, file: io.BytesIO, collector: _Collector) -> None:
            self._collector = collector
            super().__init__(file, _PROTOCOL)

        def persistent_id(self, value: object) -> object:
            return self._collector.collect(value) if type(value) in self._collector.types else None

    return CollectingPickler


class _Collector:
    """Gives tensors and buffers their persistent ids. Item 0 is the pickle, so they count from 1."""

    def __init__(self) -> None:
        self.blobs: list[Blob] = []
        self.types: set[type] = {pickle.PickleBuffer}
        self._tensor_items: dict[object, int] = {}
        if torch := sys.modules.get("torch"):
            self.types.add(torch.Tensor)

    def collect(self, value: Any) -> object:
        if isinstance(value, pickle.PickleBuffer):
            self.blobs.append(_BufferBlob(value.raw()))
            return "buffer", len(self.blobs)
        from hvdcpp._elastic import tensors

        if not tensors.is_dense(value):
            return None
        blob = tensors.TensorBlob(value)
        item = self._tensor_items.setdefault(blob.identity(), len(self.blobs) + 1)
        if item > len(self.blobs):
            self.blobs.append(blob)
        return ("tensor", item, *blob.description)


class _Unpickler(pickle.Unpickler):
    def __init__(self, items: list[memoryview], lends_items: bool = False) -> None:
        super().__init__(io.BytesIO(items[0]))
        self._items = items
        self._lends_items = lends_items
        self._tensors: dict[int, object] = {}

    def persistent_load(self, pid: Any) -> object:
        kind, item, *description = pid
        if kind == "buffer":
            return bytearray(self._items[item])
        if item not in self._tensors:
            from hvdcpp._elastic import tensors

            self._tensors[item] = tensors.rebuild(self._items[item], *description, may_keep=self._lends_items)
        return self._tensors[item]
