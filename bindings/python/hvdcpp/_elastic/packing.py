"""Packs objects into bytes: a pickle, and beside it the memory of tensors and arrays, copied only once."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import pickle
import pkgutil
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any, Protocol

from hvdcpp._elastic import layout

_PROTOCOL = 5
# Most objects in a pickle have one of these types, which need no closer look.
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})

Reference = tuple[Any, ...]


class Links:
    """Decides which objects are packed as references to live ones. This base class packs all as copies."""

    def refer(self, value: object) -> Reference | None:
        return None

    def resolve(self, reference: Reference) -> Any:
        raise ValueError(f"it holds {reference[0]!r}, which the state lacks")

    def reduce(self, value: object) -> Any:
        """As pickle's `reducer_override`."""
        return NotImplemented


NO_LINKS = Links()


class Blob(Protocol):
    """Memory that is stored beside the pickle."""

    @property
    def length(self) -> int: ...

    def copy_to(self, target: memoryview) -> None: ...


class _BufferBlob:
    def __init__(self, view: memoryview) -> None:
        self._view = view
        self.length = len(view)

    def copy_to(self, target: memoryview) -> None:
        target[:] = self._view


class Packer:
    """Pickles a value at once, which gives its `length`. Only `write` reads its tensors and arrays."""

    def __init__(self, value: object, links: Links = NO_LINKS) -> None:
        try:
            self._blobs = _take_apart(value, pickle.Pickler, links)
        except (pickle.PicklingError, AttributeError):
            # Lambdas and local classes need cloudpickle. It is the second choice, because it stores the
            # script's classes by value, so that they come back as other classes.
            import cloudpickle

            self._blobs = _take_apart(value, cloudpickle.Pickler, links)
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


def pack(value: object, links: Links = NO_LINKS) -> bytearray:
    packer = Packer(value, links)
    packed = bytearray(packer.length)
    packer.write(memoryview(packed))
    return packed


def unpack(packed: layout.Bytes, links: Links = NO_LINKS) -> Any:
    """The result shares no memory with `packed`."""
    return _Unpickler(layout.split(packed), links).load()


def unpack_in_place(packed: layout.Bytes) -> Any:
    """The result's host tensors are views of `packed`, so only read them, and drop them soon."""
    return _Unpickler(layout.split(packed), NO_LINKS, may_alias=True).load()


def _take_apart(value: object, pickler_class: Any, links: Links) -> list[Blob]:
    collector = _Collector(links)
    file = io.BytesIO()
    _with_collector(pickler_class)(file, collector).dump(value)
    return [_BufferBlob(file.getbuffer()), *collector.blobs]


@functools.cache
def _with_collector(pickler_class: Any) -> Any:
    class CollectingPickler(pickler_class):  # type: ignore[misc]
        def __init__(self, file: io.BytesIO, collector: _Collector) -> None:
            self._collector = collector
            self._public_names: dict[int, str] = {}
            super().__init__(file, _PROTOCOL)

        def persistent_id(self, value: object) -> object:
            return None if type(value) in _PLAIN_TYPES else self._collector.collect(value)

        def reducer_override(self, value: object) -> Any:
            if (reduced := self._collector.links.reduce(value)) is not NotImplemented:
                return reduced
            # pickle would name the private module that defines `value`, which a later release may move.
            if _is_defined_by_hvdcpp(value):
                self._public_names = self._public_names or _public_names()
                if name := self._public_names.get(id(value)):
                    return pkgutil.resolve_name, (name,)
            return NotImplemented if pickler_class is pickle.Pickler else super().reducer_override(value)

    return CollectingPickler


def _is_defined_by_hvdcpp(value: object) -> bool:
    definition = value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else type(value)
    return str(getattr(definition, "__module__", "")).startswith("hvdcpp.")


def _public_names() -> dict[int, str]:
    """The "module:name" of all that hvdcpp's imported public modules offer, by the object's id."""
    importlib.import_module("hvdcpp.common")  # It comes first in order, and its names need no framework.
    modules = [name for name in list(sys.modules) if name.startswith("hvdcpp.") and "._" not in name]
    names: dict[int, str] = {}
    for module in sorted(modules):
        for name in getattr(sys.modules[module], "__all__", ()):
            offered = getattr(sys.modules[module], name)
            names.setdefault(id(offered), f"{module}:{name}")
            if isinstance(offered, type):
                for method_name, method in inspect.getmembers(offered, inspect.isfunction):
                    names.setdefault(id(method), f"{module}:{name}.{method_name}")
    return names


class _Collector:
    """Gives references, tensors and buffers their persistent ids. Item 0 is the pickle."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self.blobs: list[Blob] = []
        self._types: set[type] = {pickle.PickleBuffer}
        self._tensor_items: dict[object, int] = {}
        if torch := sys.modules.get("torch"):
            self._types.add(torch.Tensor)

    def collect(self, value: Any) -> object:
        if reference := self.links.refer(value):
            return ("reference", *reference)
        if type(value) not in self._types:
            return None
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
    def __init__(self, items: list[memoryview], links: Links, may_alias: bool = False) -> None:
        super().__init__(io.BytesIO(items[0]))
        self._items = items
        self._links = links
        self._may_alias = may_alias
        self._tensors: dict[int, object] = {}

    def persistent_load(self, pid: Any) -> object:
        kind, item, *description = pid
        if kind == "reference":
            return self._links.resolve((item, *description))
        if kind == "buffer":
            return bytearray(self._items[item])
        if item not in self._tensors:
            from hvdcpp._elastic import tensors

            self._tensors[item] = tensors.rebuild(self._items[item], *description, may_alias=self._may_alias)
        return self._tensors[item]
