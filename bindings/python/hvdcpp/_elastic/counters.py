"""A checksum of the counters in a state, by which hvdrun tells whether a restart made progress.

A script that resumes in `for state.epoch in range(state.epoch, n)` repeats the committed epoch, and commits
new weights although it has got no further. Only counters such as `epoch` tell that from progress.
"""

from __future__ import annotations

import contextlib
import operator
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# The checksum is taken at each commit, so it skips the contents of deep or large containers.
_DEPTH = 4
_MOST_ITEMS = 64


def checksum(values: Iterable[object]) -> int:
    """Covers the integers, strings and lengths in `values`, but no floats, such as weights and losses."""
    counters = [counter for value in values for counter in _counters_in(value, _DEPTH)]
    return zlib.crc32(ascii(counters).encode())


def _counters_in(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, str):
        yield value
    elif hasattr(type(value), "__index__"):  # A tensor or an array counts only if it is one integer.
        with contextlib.suppress(TypeError, RuntimeError):
            yield hex(operator.index(value))
    elif isinstance(value, (dict, list, tuple, set, frozenset)):
        yield len(value)
        if depth and len(value) <= _MOST_ITEMS:
            for item in _items(value):
                yield from _counters_in(item, depth - 1)
    elif hasattr(value, "__dict__"):
        yield from _counters_in(dict(vars(value)), depth)


def _items(container: Collection[object]) -> Iterable[object]:
    if isinstance(container, (set, frozenset)):
        return ()  # Their order differs between processes.
    return container.values() if isinstance(container, Mapping) else container
