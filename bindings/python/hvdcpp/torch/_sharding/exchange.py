"""Brings the updated weights from their owners to the other members."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from hvdcpp._core import ProcessSet, local_size, size
from hvdcpp._native import BROADCAST, native_export
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import IN_PLACE, WAIT_NEXT, submit, synchronize
from hvdcpp.torch._collectives.tensors import TensorCollectives
from hvdcpp.torch._sharding.partition import alias_groups, size_of

# Between hosts, a share travels in parts, so that the link works while the later ones are being updated.
_SMALLEST_PART = 2 << 20
_MOST_PARTS = 8
_PLAIN_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


class _PlainCollectives(TensorCollectives):
    """Runs no Python code for each tensor. It is for plain ones, which the caller marks as written."""

    export = staticmethod(native_export(to_dlpack))  # type: ignore[assignment]
    mark_written = staticmethod(bool)  # type: ignore[assignment]


_submit_plain = _PlainCollectives().submit


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    kinds = set(map(operator.attrgetter("__class__", "dtype", "layout", "is_meta"), tensors))
    plain = itertools.product([Tensor, nn.Parameter], _PLAIN_DTYPES, [torch.strided], [False])
    return kinds.issubset(plain) and not any(map(Tensor.is_neg, tensors))


def _smallest_first(share: Sequence[Tensor]) -> list[Tensor]:
    sizes = list(map(operator.mul, map(Tensor.numel, share), map(Tensor.element_size, share)))
    return list(map(share.__getitem__, sorted(range(len(share)), key=sizes.__getitem__)))


class Rows(NamedTuple):
    """A parameter's rows, or with None all of it."""

    parameter: Tensor
    span: slice | None = None

    def view(self) -> Tensor:
        return self.parameter if self.span is None else self.parameter.detach()[self.span]


def cut_share(share: Sequence[Tensor], length: int, count: int) -> list[list[Rows]]:
    """`count` parts, which end within a row of a multiple of `length` bytes. The last takes the rest."""
    parts: list[list[Rows]] = [[] for _ in range(count)]
    offset = 0
    for parameter in share:
        start, offset = offset, offset + size_of(parameter)
        first, last = (min(byte // length, count - 1) for byte in (start, max(start, offset - 1)))
        if first == last or parameter.dim() == 0:
            parts[first].append(Rows(parameter))
            continue
        rows = len(parameter)
        cuts = [rows * (part * length - start) // (offset - start) for part in range(first + 1, last + 1)]
        for part, (begin, end) in enumerate(zip([0, *cuts], [*cuts, rows]), first):
            if begin < end:
                parts[part].append(Rows(parameter, slice(begin, end)))
    return parts


class WeightExchange:
    """The transfers of one step. In each, every member sends an equal part of its share to all others.

    They depend only on what all members have alike, so each member may start them as early as it can.
    """

    def __init__(self, shares: Sequence[Sequence[Tensor]], position: int, process_set: ProcessSet) -> None:
        self._position, self._process_set = position, process_set
        self._own_share = shares[position]
        self._handles: list[Any] = []
        # The smallest go first, so the first part is soon ready, and the link is busy during a long update.
        self._shares = list(map(_smallest_first, shares))
        # Empty if the shares travel whole.
        self._parts: list[tuple[list[Rows], ...]] = []
        if size() != local_size() and all(map(operator.attrgetter("is_cpu"), itertools.chain(*shares))):
            longest = max(sum(map(size_of, share)) for share in shares)
            if (count := min(longest // _SMALLEST_PART, _MOST_PARTS)) > 1:
                self._parts = list(
                    zip(*(cut_share(share, longest // count, count) for share in self._shares))
                )

    def early_updates(self) -> Iterator[set[Tensor]]:
        """For each part but the last, the parameters to update before `start_next`."""
        # The update of an alias would change memory that is being sent.
        if not self._parts or len(alias_groups(self._own_share)) < len(self._own_share):
            return
        seen: set[Tensor] = set()
        for part in self._parts[:-1]:
            parameters = {rows.parameter for rows in part[self._position]} - seen
            seen |= parameters
            yield parameters

    def start_next(self) -> None:
        self._start([[rows.view() for rows in of_member] for of_member in self._parts[len(self._handles)]])

    def _start(self, by_member: list[list[Tensor]]) -> None:
        tensors = list(itertools.chain(*by_member))
        name, first = f"hvdcpp.shard.{len(self._handles)}", self._process_set.ranks[0]
        splits = list(map(len, by_member))
        start = _submit_plain if _are_plain(tensors) else submit
        self._handles.append(
            start(
                WAIT_NEXT | IN_PLACE, BROADCAST, tensors, name, self._process_set, root=first, splits=splits
            )
            if tensors
            else None
        )

    def finish(self) -> None:
        """Call it once all of this member's share is updated."""
        if not self._parts:
            self._start(self._shares)
        while len(self._handles) < len(self._parts):
            self.start_next()
        for handle in self._handles:
            if handle is not None:
                _compat.mark_written(synchronize(handle))
