"""A script's place in its work, as far as its state shows it.

A script that resumes in `for state.epoch in range(state.epoch, n)` does the committed epoch again and commits
new weights. Only its counters tell that from progress.
"""

from __future__ import annotations

import contextlib
import operator
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# It runs at each commit, so it stays out of bulk data.
_DEPTH = 4
_MOST_ITEMS = 64


def checksum(values: Iterable[object]) -> int:
    """Of the integers, names and lengths in `values`. Floats, such as weights and losses, do not count."""
    return zlib.crc32(ascii([mark for value in values for mark in _marks(value, _DEPTH)]).encode())


def _marks(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, str):
        yield value
    elif hasattr(type(value), "__index__"):  # Tensors and arrays too, of which only single integers pass.
        with contextlib.suppress(TypeError, RuntimeError):
            yield hex(operator.index(value))
    elif isinstance(value, (dict, list, tuple, set, frozenset)):
        yield len(value)
        if depth and len(value) <= _MOST_ITEMS:
            for item in _items(value):
                yield from _marks(item, depth - 1)
    elif hasattr(value, "__dict__"):
        yield from _marks(dict(vars(value)), depth)


def _items(container: Collection[object]) -> Iterable[object]:
    if isinstance(container, (set, frozenset)):
        return ()  # Their order differs between processes.
    return container.values() if isinstance(container, Mapping) else container
