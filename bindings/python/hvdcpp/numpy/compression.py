"""The compressors, and the interface for one of your own."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdcpp._core.compression import Compressor
from hvdcpp.common.compression import Int8Compressor, NoneCompressor
from hvdcpp.numpy._arrays import Array, as_array

__all__ = ["Compression", "Compressor", "FP16Compressor", "Int8Compressor", "NoneCompressor"]


class FP16Compressor:
    """Sends floating-point arrays as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Array, np.dtype[Any]]:
        array = as_array(tensor)
        sent = array.astype(np.float16, copy=False) if array.dtype.kind == "f" else array
        return sent, array.dtype.newbyteorder("=")

    @staticmethod
    def decompress(tensor: Array, ctx: np.dtype[Any]) -> Array:
        return tensor.astype(ctx, copy=False)


class Compression:
    """The values for `compression=`: `none`, `fp16` and `int8`. There is no `bf16`, which NumPy lacks."""

    none = NoneCompressor
    fp16 = FP16Compressor
    int8 = Int8Compressor
