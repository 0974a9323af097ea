"""Ways to send fewer bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from hvdcpp import _native


class Compressor(Protocol):
    """What `compression=` takes. The compressed tensors are what is reduced."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any, /) -> Tensor: ...


class NoneCompressor:
    """Leaves tensors as they are."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: None) -> Tensor:
        return tensor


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
    """The built-in compressors."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def kernel_form(compression: Compressor) -> int:
    """How the GPU's pack and unpack kernels can do this compressor's work; AS_IS if they cannot."""
    for compressor, form in ((FP16Compressor, _native.AS_FLOAT16), (BF16Compressor, _native.AS_BFLOAT16)):
        if compression is compressor or type(compression) is compressor:
            return form
    return _native.AS_IS


def compressed(
    compression: Compressor, tensors: Iterable[Tensor], collective: Callable[[list[Tensor]], Sequence[Tensor]]
) -> list[Tensor]:
    """Runs `collective` on the compressed tensors and decompresses its results."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in pairs])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]
