"""The compressors that every framework shares."""

from hvdcpp._core.compression import Int8Compressor, NoneCompressor

__all__ = ["Int8Compressor", "NoneCompressor"]
