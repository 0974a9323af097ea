"""Memory for whole commits."""

from __future__ import annotations

import contextlib
import mmap
import os

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 1 << 18


def allocate(length: int) -> memoryview:
    """In huge pages where it can: touching small ones for the first time costs ten copies."""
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
    """`==` on views goes byte by byte, and holds up all other threads meanwhile."""
    chunks = (slice(start, start + _CHUNK_BYTES) for start in range(0, len(first), _CHUNK_BYTES))
    return len(first) == len(second) and all(bytes(first[chunk]) == bytes(second[chunk]) for chunk in chunks)
