"""The compressor that every framework shares."""

from hvdcpp._core.compression import NoneCompressor

__all__ = ["NoneCompressor"]
