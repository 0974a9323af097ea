"""Allocates and compares the large buffers that hold commits."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
from collections.abc import Iterator

from hvdcpp._limits import describe_error

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 1 << 18


def allocate(length: int) -> memoryview:
    """Asks for huge pages, since the first touch of small pages costs as much as ten copies of the data."""
    with _explaining_failure(length):
        if length < _HUGE_PAGE_BYTES:
            return memoryview(bytearray(length))
        memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def map_file(fd: int, length: int) -> memoryview:
    with _explaining_failure(length):
        return memoryview(mmap.mmap(fd, length))


@contextlib.contextmanager
def _explaining_failure(length: int) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        cause = error if isinstance(error, OSError) else OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        message = f"cannot allocate {length / 2**20:.1f} MiB for a commit: {describe_error(cause)}"
        raise OSError(cause.errno, message) from None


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
