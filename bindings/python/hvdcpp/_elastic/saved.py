"""Saved copies of objects. Large ones reuse their memory, since fresh pages cost more than the copy."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from typing import Any

from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.packing import Outline, unpack

_LARGE_BYTES = 1 << 18

_is_sharing = False


def share_with_agent() -> None:
    """From now on, large copies go to memory that can be handed to another process."""
    global _is_sharing
    _is_sharing = True


class _Arena:
    def __init__(self, length: int) -> None:
        self.capacity = length + length // 8  # Room to grow, which costs nothing until it is touched.
        self.was_made_to_share = _is_sharing
        self.fd = self._shared_file() if _is_sharing else None
        if self.fd is not None:
            self.memory = mmap.mmap(self.fd, self.capacity)
        else:
            self.memory = mmap.mmap(-1, self.capacity, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                self.memory.madvise(mmap.MADV_HUGEPAGE)

    def fits(self, length: int) -> bool:
        return self.capacity // 2 <= length <= self.capacity and self.was_made_to_share == _is_sharing

    def _shared_file(self) -> int | None:
        fd = os.memfd_create("hvdcpp-commit")
        weakref.finalize(self, os.close, fd)
        try:
            os.ftruncate(fd, self.capacity)
        except OSError:  # `ulimit -f` holds for memory files too.
            return None
        return fd


class Block:
    """A packed object. Its memory stays as it is while anything refers to the block."""

    def __init__(self, view: Bytes, fd: int | None = None) -> None:
        self.view = memoryview(view)
        self.fd = fd


class Saved:
    """Holds the copy that was stored last."""

    def __init__(self) -> None:
        self.block: Block | None = None
        self._spares: list[_Arena] = []

    def store(self, value: object) -> None:
        outline = Outline(value)  # If this raises, the old copy stays.
        self.block = None
        block = self._allocate(outline.length)
        outline.write(block.view)
        self.block = block

    def load(self) -> Any:
        if self.block is None:
            raise RuntimeError(
                "There is nothing to restore: the last save was interrupted, or none was made."
            )
        return unpack(self.block.view)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (bytearray(self.block.view) if self.block else None,)

    def _allocate(self, length: int) -> Block:
        self._spares[:] = [arena for arena in self._spares if arena.fits(length)]
        if length < _LARGE_BYTES:
            return Block(bytearray(length))
        arena = self._spares.pop() if self._spares else _Arena(length)
        block = Block(memoryview(arena.memory)[:length], arena.fd)
        weakref.finalize(block, self._spares.append, arena)
        return block


def _revived(packed: bytearray | None) -> Saved:
    saved = Saved()
    saved.block = None if packed is None else Block(packed)
    return saved
