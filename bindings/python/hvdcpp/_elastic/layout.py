"""The stored format's sequence: a table of lengths, then byte strings that are aligned for any dtype."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Union

Bytes = Union[bytes, bytearray, memoryview]

_ALIGNMENT = 64
_NUMBER_BYTES = 8


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def padded(data: Bytes) -> bytes:
    return bytes(data).ljust(aligned(len(data)), b"\0")


def table(lengths: Sequence[int]) -> bytes:
    """The start of a sequence whose items have these lengths."""
    return padded(struct.pack(f"<{len(lengths) + 1}Q", len(lengths), *lengths))


def join(items: Sequence[Bytes]) -> bytes:
    return b"".join([table([len(item) for item in items]), *map(padded, items)])


def split(sequence: Bytes) -> list[memoryview]:
    view = memoryview(sequence)
    (count,) = struct.unpack_from("<Q", view)
    offset = aligned((count + 1) * _NUMBER_BYTES)
    items = []
    for length in struct.unpack_from(f"<{count}Q", view, _NUMBER_BYTES):
        items.append(view[offset : offset + length])
        offset += aligned(length)
    return items
