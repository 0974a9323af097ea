"""The compressors of DistributedTrainer, and the interface for one of your own."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdcpp._core.compression import Compressor
from hvdcpp.common.compression import NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor:
    """Sends floating-point arrays as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        is_float = np.issubdtype(tensor.dtype, np.floating)
        return tensor.astype("float16", copy=False) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx, copy=False)


class Compression:
    """The values for the `compression=` of `DistributedTrainer`: `none` and `fp16`."""

    none = NoneCompressor
    fp16 = FP16Compressor
