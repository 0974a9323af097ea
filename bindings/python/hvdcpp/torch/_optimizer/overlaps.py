"""Finds the gradients that cannot be reduced where they lie, because another tensor needs that memory.

Autograd hands out slices of one block as the gradients of concatenated parameters, and the same block to both
sides of a sum. Users keep gradients in a flat buffer of their own, and there they must stay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hvdcpp.torch import _compat


def _byte_range(gradient: Tensor) -> tuple[int, int]:
    """Gradients with gaps may interleave, as a buffer's columns do, so only their first byte counts."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(gradient.shape, gradient.stride()))
    start = gradient.data_ptr()
    return start, start + (gradient.nbytes if span == gradient.numel() else 1)


class Overlaps:
    """How the gradients of these parameters share memory at this moment."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        blocks: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for parameter in parameters:
            gradient = parameter.grad
            is_plain = type(gradient) is Tensor and gradient.layout == torch.strided
            if gradient is not None and is_plain and gradient.numel():
                blocks[_compat.storage_id(gradient)].append((*_byte_range(gradient), id(parameter)))
        self._overlapping: set[int] = set()
        # The parameters whose block holds these gradients and nothing else.
        self._among_themselves: set[int] = set()
        for storage, ranges in blocks.items():
            if _compat.count_tensors_on(storage) <= len(ranges):
                self._among_themselves.update(key for _, _, key in ranges)
            reach, furthest = 0, 0
            for start, end, key in sorted(ranges):
                if start < reach:
                    self._overlapping.update((key, furthest))
                if end > reach:
                    reach, furthest = end, key

    def needs_own_memory(self, parameter: Tensor, gradient: Tensor) -> bool:
        """For a gradient that shares its storage with some other tensor."""
        if id(parameter) in self._overlapping:
            return True
        if _compat.is_view(gradient):
            return False
        if gradient.untyped_storage().nbytes() == gradient.nbytes:
            return True
        # Autograd has just made it, so the other tensor may be the gradient of a parameter that stays local.
        return _compat.version_of(gradient) == 0 and id(parameter) not in self._among_themselves
