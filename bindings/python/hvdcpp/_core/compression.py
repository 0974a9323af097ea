"""Compression around a collective, for any kind of array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

Array = TypeVar("Array")


class Compressor(Protocol):
    """What `compression=` takes. The compressed arrays are what is reduced."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, ctx: Any, /) -> Any: ...


class NoneCompressor:
    """Leaves tensors as they are."""

    __module__ = "hvdcpp.common.compression"  # The public name, for pickles.

    @staticmethod
    def compress(tensor: Array) -> tuple[Array, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Array, ctx: None) -> Array:
        return tensor


def compressed(
    compression: Compressor, tensors: Iterable[Any], collective: Callable[[list[Array]], Sequence[Array]]
) -> list[Any]:
    """Runs `collective` on the compressed tensors and decompresses its results, except any that is None."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in pairs])
    return [
        None if result is None else compression.decompress(result, ctx)
        for result, (_, ctx) in zip(results, pairs)
    ]
