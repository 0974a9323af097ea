"""The base class of states and of their handlers.

A user's subclass keeps its saved copy in attributes of its own choosing, and after a restart its `restore`
looks for them in a new process. So the subclass's `save` is wrapped, to find out which attributes it
changes. Those are "carried": they go into every commit. The others are live objects and settings, which the
script builds again.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hvdcpp._elastic import rollback
from hvdcpp._elastic.packing import pack, unpack
from hvdcpp._elastic.saved import Saved

# Each object inside an attribute, with its version. Holding the object keeps its address from being reused.
_Fingerprint = list[tuple[object, int]]


class Restorable:
    """Something that can be saved, restored and synced. Pickles of it hold the names of its attributes."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        save = cls.save
        if not save.__module__.startswith("hvdcpp.") and not hasattr(save, "is_watched"):
            cls.save = _watched(save)  # type: ignore[method-assign]

    def save(self) -> None:
        """Keep a copy of the current state, for `restore`."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Go back to what was saved last."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Give every rank the state of rank 0. All ranks call it together."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def _saved_attributes(self) -> Saved | None:
        """A packed copy of the carried attributes, or None if there are none."""
        if not (carried := self._carried_values()):
            return None
        saved: Saved = vars(self).setdefault("_carried", Saved())
        saved.store(carried)
        return saved

    def _carried_values(self) -> dict[str, Any]:
        attributes = vars(self)
        names = attributes.keys() & attributes.get("_carried_names", ())
        return {name: attributes[name] for name in sorted(names)}

    def _counter_holders(self) -> list[object]:
        """The values that may hold the script's counters, such as its epoch."""
        return list(self._carried_values().values())

    def _adopt_attributes(self, attributes: dict[str, Any]) -> None:
        """Take over the carried attributes from a commit of another process."""
        vars(self).update(attributes)
        vars(self).setdefault("_carried_names", set()).update(attributes)


def _watched(save: Callable[..., Any]) -> Callable[..., Any]:
    """`save`, extended to record the names of the attributes that it changes, and to undo that on failure."""

    @functools.wraps(save)
    def watched_save(self: Restorable, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self)
        carried: set[str] = attributes.setdefault("_carried_names", set())
        rebound: set[str] = attributes.setdefault("_rebound_names", set())
        objects, before = dict(attributes), _fingerprints(self, carried)
        with rollback.all_or_nothing():
            # What `save` overwrites in place can come back only from a copy.
            copies = _packed_copies(objects, carried - rebound)
            rollback.on_failure(functools.partial(_put_back, attributes, carried, objects, copies))
            try:
                result = save(self, *args, **kwargs)
            finally:
                for name, after in _fingerprints(self, carried).items():
                    if not _is_same(before.get(name, []), after):
                        carried.add(name)
        rebound.clear()
        rebound.update(name for name in carried & objects.keys() if attributes.get(name) is not objects[name])
        return result

    watched_save.is_watched = True  # type: ignore[attr-defined]
    return watched_save


def _packed_copies(objects: dict[str, Any], names: set[str]) -> dict[str, bytearray]:
    copies = {}
    for name in names & objects.keys():
        with contextlib.suppress(Exception):  # It need not pickle unless hvdrun keeps the commits.
            copies[name] = pack(objects[name])
    return copies


def _put_back(
    attributes: dict[str, Any], carried: set[str], objects: dict[str, Any], copies: dict[str, bytearray]
) -> None:
    for name in carried:
        if name in copies and attributes.get(name) is objects[name]:
            attributes[name] = unpack(copies[name])
        elif name in objects:
            attributes[name] = objects[name]
        else:
            attributes.pop(name, None)


def _fingerprints(owner: Restorable, carried: set[str]) -> dict[str, _Fingerprint]:
    names = vars(owner).keys() - carried - {"_carried_names", "_rebound_names"}
    return {name: list(_contents(vars(owner)[name], set())) for name in names}


def _contents(value: Any, seen: set[int]) -> Iterator[tuple[object, int]]:
    yield value, _version(value)
    if isinstance(value, (dict, list, tuple, set)) and id(value) not in seen:
        seen.add(id(value))
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _contents(item, seen)


def _version(value: Any) -> int:
    """A number that changes when a tensor, an array or a module is overwritten in place."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.nn.Module):
        return sum(map(_version, (*value.parameters(), *value.buffers())))
    if torch and isinstance(value, torch.Tensor):
        from hvdcpp.torch._compat import version_of

        with contextlib.suppress(RuntimeError):  # Inference tensors have no version counter.
            return version_of(value)
    if numpy and isinstance(value, numpy.ndarray):
        return zlib.crc32(value.tobytes())
    return 0


def _is_same(before: _Fingerprint, after: _Fingerprint) -> bool:
    return len(before) == len(after) and all(
        old is new and m == n for (old, m), (new, n) in zip(before, after)
    )
