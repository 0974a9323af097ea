"""The compressors, and the interface for one of your own."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from hvdcpp._core.compression import Compressor
from hvdcpp.common.compression import Int8Compressor, NoneCompressor

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int8Compressor",
    "NoneCompressor",
]


class _CastCompressor:
    dtype: Any

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        return tensor.astype(cls.dtype) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx)


class FP16Compressor(_CastCompressor):
    """Sends floating-point arrays as float16."""

    dtype = jnp.float16


class BF16Compressor(_CastCompressor):
    """Sends floating-point arrays as bfloat16."""

    dtype = jnp.bfloat16


class Compression:
    """The values for `compression=`: `none`, `fp16`, `bf16` and `int8`. See docs/compression.md."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor
