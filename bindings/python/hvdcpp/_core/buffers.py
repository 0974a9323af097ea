"""The collectives on plain buffers, such as a bytearray or an `array.array`. They need no framework."""

from __future__ import annotations

from typing import Any

from hvdcpp import _native
from hvdcpp._core.collectives import Collectives


class BufferCollectives(Collectives[Any]):
    """New results are memoryviews. A buffer that the runtime cannot address is refused, and not copied."""

    @staticmethod
    def export(array: Any, reduces: bool) -> Any:
        return array

    @staticmethod
    def convert(given: Any, in_place: bool, op: int | None, is_scaled: bool) -> Any:
        return given

    @staticmethod
    def allocate(like: Any) -> tuple[Any, Any]:
        result = _native.allocate_like(like)
        return result, result

    @staticmethod
    def adopt(memory: Any, like: Any) -> Any:
        return memory

    @staticmethod
    def copy_back(given: Any, converted: Any) -> None:
        memoryview(given)[:] = converted

    def describe(self, array: Any) -> str:
        view = memoryview(array)
        return f"'{view.format}' {view.shape}"

    def splits_from_list(self, counts: list[int], splits: object) -> Any:
        return counts


collectives = BufferCollectives()
