"""Compression around a collective, for any kind of array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

Array = TypeVar("Array")

_ONLY_IN_ALLREDUCE = (
    "Compression.int8 works only as the compression= of allreduce, grouped_allreduce and "
    "DistributedOptimizer. Elsewhere, use Compression.fp16 or leave the compression out."
)


class Compressor(Protocol):
    """The interface of what `compression=` takes. Any object with these two methods will do."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Return the array to reduce in place of `tensor`, and a context for `decompress`."""

    def decompress(self, tensor: Any, ctx: Any, /) -> Any:
        """Turn the reduced `tensor` back. `ctx` is the context that `compress` has returned."""


class NoneCompressor:
    """Leaves tensors as they are."""

    __module__ = "hvdcpp.common.compression"  # The public name, for pickles.

    @staticmethod
    def compress(tensor: Array) -> tuple[Array, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Array, ctx: None) -> Array:
        return tensor


class Int8Compressor:
    """Sends floats between hosts as int8, with a scale for each block. On one host it changes nothing.

    It works only as the `compression=` of an all-reduce or of an optimizer, and its two methods raise
    `ValueError`. Bytes with different scales cannot be added, so the runtime compresses inside the
    all-reduce. See docs/compression.md.
    """

    __module__ = "hvdcpp.common.compression"

    @staticmethod
    def compress(tensor: Any) -> NoReturn:
        raise ValueError(_ONLY_IN_ALLREDUCE)

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> NoReturn:
        raise ValueError(_ONLY_IN_ALLREDUCE)


def is_int8(compression: Compressor) -> bool:
    return compression is Int8Compressor or type(compression) is Int8Compressor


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
