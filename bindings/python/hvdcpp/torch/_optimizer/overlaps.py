"""Finds the gradients that cannot be reduced where they lie, because another tensor needs that memory.

Autograd hands out slices of one block as the gradients of concatenated parameters, and the same block to both
sides of a sum. Users keep gradients in a flat buffer of their own, and there they must stay.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from hvdcpp.torch import _compat


def _byte_range(gradient: Tensor) -> tuple[int, int]:
    """Gradients with gaps may interleave, as a buffer's columns do, so only their first byte counts."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(gradient.shape, gradient.stride()))
    start = gradient.data_ptr()
    return start, start + (gradient.nbytes if span == gradient.numel() else 1)


def _with_plain_gradients(parameters: Iterable[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Those whose gradient has a storage, and the gradients. No Python code runs for each."""
    chosen = list(parameters)
    for path, wanted in (("grad.__class__", Tensor), ("grad.layout", torch.strided)):
        chosen = list(
            compress(chosen, map(operator.is_, map(operator.attrgetter(path), chosen), repeat(wanted)))
        )
    return chosen, list(map(operator.attrgetter("grad"), chosen))


class Overlaps:
    """How the gradients of `asked` share memory with those of `all_parameters()`.

    Finding that out looks at every parameter, so it is put off until an answer depends on it.
    """

    def __init__(self, all_parameters: Callable[[], Iterable[Tensor]], asked: Sequence[Tensor]) -> None:
        self._all_parameters, self._asked = all_parameters, asked
        self._has_looked = False
        self._overlapping: set[int] = set()
        # The parameters whose block holds these gradients and nothing else.
        self._among_themselves: set[int] = set()

    def _look(self) -> None:
        self._has_looked = True
        wanted = set(_compat.storage_ids(_with_plain_gradients(self._asked)[1]))
        parameters, gradients = _with_plain_gradients(self._all_parameters())
        storages = list(_compat.storage_ids(gradients))
        blocks: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        rows = zip(parameters, gradients, storages)
        for parameter, gradient, storage in compress(rows, map(wanted.__contains__, storages)):
            if gradient.numel():
                blocks[storage].append((*_byte_range(gradient), id(parameter)))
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
        is_view = _compat.is_view(gradient)
        # Under an older torch this holds for the last gradient of every bucket, since its hook runs while
        # autograd still has an alias of it.
        if not is_view and gradient.untyped_storage().nbytes() == gradient.nbytes:
            return True
        if not self._has_looked:
            self._look()
        if id(parameter) in self._overlapping:
            return True
        if is_view:
            return False
        # Autograd has just made it, so the other tensor may be the gradient of a parameter that stays local.
        return _compat.version_of(gradient) == 0 and id(parameter) not in self._among_themselves
