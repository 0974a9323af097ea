"""One collective at one size: its inputs, its right result and its bandwidth."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

REDUCING = ("allreduce", "reducescatter")
# hvdcpp's other collectives return a new tensor.
WITH_IN_PLACE_FORM = ("allreduce", "broadcast")
# For these, `size` covers the shares of all ranks, while `count` is the share of one.
_SHARED_OUT = ("allgather", "reducescatter", "alltoall")

# Inputs repeat after this many elements. It is prime, so a chunk in the wrong place is still wrong.
_PERIOD = 8191
# So few ranks add to any one element that no partial result passes 127. Then every order of
# reduction is exact in every dtype, at any number of ranks.
_MOST_CONTRIBUTORS = 6
_HIGHEST_TERM = {"sum": 21, "avg": 21, "prod": 2}


@dataclass(frozen=True)
class Case:
    collective: str
    count: int
    datatype: str
    op: str | None
    root: int | None
    ranks: int
    # How many bytes past a page boundary its tensors start. None leaves that to torch.
    offset: int | None = None

    @staticmethod
    def count_for(size: int, collective: str, datatype: str, ranks: int) -> int:
        """The largest count whose size is at most `size`."""
        element: int = getattr(torch, datatype).itemsize
        return size // element // (ranks if collective in _SHARED_OUT else 1)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.datatype)
        return dtype

    @property
    def _whole(self) -> int:
        return self.count * (self.ranks if self.collective in _SHARED_OUT else 1)

    @property
    def size(self) -> int:
        return self._whole * self.dtype.itemsize

    @property
    def input_count(self) -> int:
        return self.count if self.collective == "allgather" else self._whole

    @property
    def output_count(self) -> int:
        return self.count if self.collective == "reducescatter" else self._whole

    @property
    def bus_factor(self) -> float:
        """What an ideal algorithm puts on one rank's link, as a multiple of the size."""
        if self.collective in ("broadcast", "sendrecv"):
            return 1.0
        return (2 if self.collective == "allreduce" else 1) * (self.ranks - 1) / self.ranks

    def neighbors_of(self, rank: int) -> tuple[int, int]:
        """In sendrecv the ranks form a ring. Returns whom `rank` sends to, and whom it receives from."""
        return (rank + 1) % self.ranks, (rank - 1) % self.ranks

    def input_of(self, rank: int, seed: int, device: torch.device) -> Tensor:
        return self.placed(self._repeat(self._period_of(rank, seed), 0, self.input_count, device))

    def placed(self, values: Tensor) -> Tensor:
        """The values in memory that starts at the case's offset."""
        if self.offset is None:
            return values
        block = values.new_empty(len(values) + mmap.PAGESIZE // values.itemsize)
        start = (self.offset - block.data_ptr()) % mmap.PAGESIZE // values.itemsize
        return block[start : start + len(values)].copy_(values)

    def count_wrong(self, result: Tensor, rank: int, seed: int) -> int:
        """How many elements of `rank`'s result are wrong, if all ranks made their inputs with `seed`."""
        if result.shape != (self.output_count,) or result.dtype != self.dtype:
            return self.output_count
        start = rank * self.count if self.collective in ("reducescatter", "alltoall") else 0
        wrong = 0
        for part, period in zip(result.split(self.count), self._right_periods(rank, seed)):
            right = self._repeat(period, start, self.count, result.device)
            if self.op == "avg" and self.dtype.is_floating_point:
                # A library may divide the terms or the sum.
                tolerance = _MOST_CONTRIBUTORS * torch.finfo(self.dtype).eps
                wrong += self.count - int(torch.isclose(part, right, rtol=tolerance, atol=0).count_nonzero())
            else:
                wrong += int((part != right).count_nonzero())
        return wrong

    def _period_of(self, rank: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed * self.ranks + rank)
        values = torch.randint(1, _HIGHEST_TERM.get(self.op or "", 127) + 1, (_PERIOD,), generator=generator)
        if self.op in _HIGHEST_TERM:
            idle = (torch.arange(_PERIOD) + rank) % math.ceil(self.ranks / _MOST_CONTRIBUTORS) != 0
            values[idle] = 1 if self.op == "prod" else 0
        return values

    def _right_periods(self, rank: int, seed: int) -> list[Tensor]:
        """One for each `count` elements of `rank`'s result."""
        if self.collective == "sendrecv":
            return [self._period_of(self.neighbors_of(rank)[1], seed)]
        if self.root is not None:
            return [self._period_of(self.root, seed)]
        periods = [self._period_of(each, seed) for each in range(self.ranks)]
        if self.op is None:
            return periods
        terms = torch.stack(periods).double()
        reduced = {"sum": terms.sum(0), "prod": terms.prod(0), "max": terms.amax(0), "min": terms.amin(0)}
        return [reduced["sum"] / self.ranks if self.op == "avg" else reduced[self.op]]

    def _repeat(self, period: Tensor, start: int, count: int, device: torch.device) -> Tensor:
        turned = period.roll(-(start % _PERIOD)).to(device, self.dtype)
        return turned.repeat(math.ceil(count / _PERIOD))[:count]
