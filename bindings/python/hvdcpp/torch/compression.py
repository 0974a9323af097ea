"""The compressors, and the interface for one of your own."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from hvdcpp.common.compression import Int8Compressor, NoneCompressor

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int8Compressor",
    "NoneCompressor",
]


class Compressor(Protocol):
    """The interface of what `compression=` takes. Any object with these two methods will do."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]:
        """Return the tensor to reduce in place of `tensor`, and a context for `decompress`."""

    def decompress(self, tensor: Tensor, ctx: Any, /) -> Tensor:
        """Turn the reduced `tensor` back. `ctx` is the context that `compress` has returned."""


class _CastingCompressor:
    dtype: ClassVar[torch.dtype]

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.to(cls.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floating-point tensors as float16."""

    dtype = torch.float16


class BF16Compressor(_CastingCompressor):
    """Sends floating-point tensors as bfloat16, which keeps float32's range."""

    dtype = torch.bfloat16


class Compression:
    """The values for `compression=`: `none`, `fp16`, `bf16` and `int8`. See docs/compression.md."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor
