"""Carries what a subclass's own `save` keeps over to the next process, where `restore` will look for it."""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hvdcpp._elastic.saved import Saved

_Fingerprint = list[tuple[object, int]]  # It holds the objects, so that no new one can take their address.


class Carrier:
    """Only attributes that `save` changes are carried. The others are the live objects, and settings."""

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
        """The values in which the script may keep its place."""
        return list(self._carried_values().values())

    def _adopt_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        vars(self).setdefault("_carried_names", set()).update(attributes)


def _watched(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def watched_save(self: Carrier, *args: Any, **kwargs: Any) -> Any:
        carried: set[str] = vars(self).setdefault("_carried_names", set())
        before = _fingerprints(self, carried)
        result = save(self, *args, **kwargs)
        for name, after in _fingerprints(self, carried).items():
            if not _is_same(before.get(name, []), after):
                carried.add(name)
        return result

    watched_save.is_watched = True  # type: ignore[attr-defined]
    return watched_save


def _fingerprints(owner: Carrier, carried: set[str]) -> dict[str, _Fingerprint]:
    names = vars(owner).keys() - carried - {"_carried_names"}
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
        with contextlib.suppress(RuntimeError):  # Inference tensors have none.
            return int(value._version)
    if numpy and isinstance(value, numpy.ndarray):
        return zlib.crc32(value.tobytes())
    return 0


def _is_same(before: _Fingerprint, after: _Fingerprint) -> bool:
    return len(before) == len(after) and all(
        old is new and m == n for (old, m), (new, n) in zip(before, after)
    )
