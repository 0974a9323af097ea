"""The compressors, and the interface for one of your own."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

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


class FP16Compressor:
    """Sends floating-point tensors as float16."""

    _dtype = tf.float16

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        tensor = tf.convert_to_tensor(tensor)
        return tf.cast(tensor, cls._dtype) if tensor.dtype.is_floating else tensor, tensor.dtype.base_dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class BF16Compressor(FP16Compressor):
    """Sends floating-point tensors as bfloat16, which has the range of float32."""

    _dtype = tf.bfloat16


class Compression:
    """The values for `compression=`: `none`, `fp16`, `bf16` and `int8`. See docs/compression.md."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor
