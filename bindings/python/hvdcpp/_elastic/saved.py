"""Saved copies of objects. Large ones reuse their memory, since fresh pages cost more than the copy."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from hvdcpp._elastic import rollback
from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.memory import allocate, create_file, map_file
from hvdcpp._elastic.packing import NO_LINKS, Links, Packer, unpack
from hvdcpp._elastic.protocol import socket_name

_LARGE_BYTES = 1 << 18


class _Arena:
    """Reusable memory for one large copy. On rank 0 it is a memory file, which the uploader can map."""

    def __init__(self, length: int) -> None:
        self.capacity = length + length // 8  # Room to grow, which costs nothing until it is touched.
        self.fd = create_file(self.capacity) if socket_name() else None
        if self.fd is not None:
            weakref.finalize(self, os.close, self.fd)
        self.memory = allocate(self.capacity) if self.fd is None else map_file(self.fd, self.capacity)

    def fits(self, length: int) -> bool:
        return self.capacity // 2 <= length <= self.capacity


class Block:
    """A packed object. Its memory stays as it is while anything refers to the block."""

    def __init__(self, view: Bytes, fd: int | None = None) -> None:
        self.view = memoryview(view)
        self.fd = fd


class Saved:
    """Holds a packed copy of the value that was stored last."""

    def __init__(self) -> None:
        self.block: Block | None = None
        self._spares: list[_Arena] = []

    def store(self, value: object, links: Links = NO_LINKS) -> None:
        """The old copy stays if this raises, and comes back if the save around it does."""
        packer = Packer(value, links)
        block = self._allocate(packer.length)
        packer.write(block.view)
        rollback.assign(self, "block", block)

    def load(self, unpacker: Callable[[Bytes], Any] = unpack) -> Any:
        if self.block is None:
            raise RuntimeError("There is nothing to restore: no save was made.")
        return unpacker(self.block.view)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (bytearray(self.block.view) if self.block else None,)

    def _allocate(self, length: int) -> Block:
        self._spares[:] = [arena for arena in self._spares if arena.fits(length)]
        if length < _LARGE_BYTES:
            return Block(bytearray(length))
        arena = self._spares.pop() if self._spares else _Arena(length)
        block = Block(arena.memory[:length], arena.fd)
        weakref.finalize(block, self._spares.append, arena)
        return block


def _revived(packed: bytearray | None) -> Saved:
    """Pickles of a whole state name this function."""
    saved = Saved()
    saved.block = None if packed is None else Block(packed)
    return saved
