"""Allocates and compares the large buffers that hold commits."""

from __future__ import annotations

import contextlib
import mmap
import os

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 1 << 18


def allocate(length: int) -> memoryview:
    """Asks for huge pages, since the first touch of small pages costs as much as ten copies of the data."""
    if length < _HUGE_PAGE_BYTES:
        return memoryview(bytearray(length))
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def create_file(length: int) -> int | None:
    """The descriptor of a memory file, which another process can map. None if `ulimit -f` forbids it."""
    fd = os.memfd_create("hvdcpp-commit")
    try:
        os.ftruncate(fd, length)
    except OSError:
        os.close(fd)
        return None
    return fd


def are_equal(first: memoryview, second: memoryview) -> bool:
    """Compares in chunks, because `==` on views goes byte by byte and holds the GIL all the while."""
    chunks = (slice(start, start + _CHUNK_BYTES) for start in range(0, len(first), _CHUNK_BYTES))
    return len(first) == len(second) and all(bytes(first[chunk]) == bytes(second[chunk]) for chunk in chunks)
