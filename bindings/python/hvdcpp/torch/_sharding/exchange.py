"""Brings the updated weights from their owners to the other members."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hvdcpp._core import ProcessSet, local_size, size
from hvdcpp._native import BROADCAST
from hvdcpp.torch._collectives import IN_PLACE, WAIT_NEXT, submit, synchronize
from hvdcpp.torch._sharding.partition import alias_groups, size_of

# Between hosts, a share travels in parts, so that the link works while the later ones are being updated.
_SMALLEST_PART = 2 << 20
_MOST_PARTS = 8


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
        if size() == local_size() or not all(parameter.is_cpu for share in shares for parameter in share):
            count, length = 1, 1
        else:
            longest = max(sum(map(size_of, share)) for share in shares)
            count = max(1, min(longest // _SMALLEST_PART, _MOST_PARTS))
            length = max(1, longest // count)
        # The smallest go first, so the first part is soon ready, and the link is busy during a long update.
        self._parts = list(zip(*(cut_share(sorted(share, key=size_of), length, count) for share in shares)))

    def early_updates(self) -> Iterator[set[Tensor]]:
        """For each part but the last, the parameters to update before `start_next`."""
        # The update of an alias would change memory that is being sent.
        if len(self._parts) == 1 or len(alias_groups(self._own_share)) < len(self._own_share):
            return
        seen: set[Tensor] = set()
        for part in self._parts[:-1]:
            parameters = {rows.parameter for rows in part[self._position]} - seen
            seen |= parameters
            yield parameters

    def start_next(self) -> None:
        index = len(self._handles)
        part = self._parts[index]
        tensors = [rows.view() for of_member in part for rows in of_member]
        name, first = f"hvdcpp.shard.{index}", self._process_set.ranks[0]
        splits = list(map(len, part))
        self._handles.append(
            submit(
                WAIT_NEXT | IN_PLACE, BROADCAST, tensors, name, self._process_set, root=first, splits=splits
            )
            if tensors
            else None
        )

    def finish(self) -> None:
        """Call it once all of this member's share is updated."""
        while len(self._handles) < len(self._parts):
            self.start_next()
        for handle in self._handles:
            if handle is not None:
                synchronize(handle)
