"""Allocates and compares the large buffers that hold commits."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import resource
from collections.abc import Iterator

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 1 << 18

_LIMITS: dict[int | None, list[tuple[int, str, str]]] = {
    errno.ENOMEM: [(resource.RLIMIT_AS, "v", "the address space"), (resource.RLIMIT_DATA, "d", "the data")],
    errno.EFBIG: [(resource.RLIMIT_FSIZE, "f", "each file")],
}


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
        number = getattr(error, "errno", errno.ENOMEM)
        message = f"cannot allocate {length / 2**20:.1f} MiB for a commit: {explain(number)}"
        raise OSError(number, message) from None


def explain(number: int | None) -> str:
    """The text of an errno, with the limits of this process that can cause it."""
    causes = [os.strerror(number or 0)]
    for kind, flag, subject in _LIMITS.get(number, ()):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            causes.append(f"(`ulimit -{flag}` limits {subject} to {limit >> 10} KiB; raise that limit)")
    return " ".join(causes)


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
