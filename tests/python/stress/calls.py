"""Makes a scenario's calls, and checks each result against one that the rank works out alone."""

from __future__ import annotations

import random

from hvdcpp import _core as hvd
from stress.scenario import Call
from support.plain_tensors import Matrix, content_of, pack, submit

# An input repeats after so many elements. It is prime, so a chunk in the wrong place is still wrong.
_PERIOD = 127
# Small enough for the sum of eight to be exact in every dtype.
_NOISE = [byte >> 3 for byte in random.Random(0).randbytes(4099 + _PERIOD)]
_REDUCE = {"sum": sum, "min": min, "max": max}


class WrongResultError(AssertionError):
    pass


def _splits(call: Call, rank: int) -> list[int]:
    """The rows that `rank` addresses to each member in an alltoall."""
    share = call.tensors[0][1] // len(call.members) + 1
    return [(call.number * 31 + rank * 17 + member * 7919) % (share + 1) for member in call.members]


class _Tensor:
    """One tensor of a call, as each rank has it."""

    def __init__(self, call: Call, index: int) -> None:
        self._call = call
        self._index = index
        self.dtype, self._rows, columns = call.tensors[index]
        self.columns = columns + (hvd.rank() == call.dissenter)

    def _period(self, rank: int) -> list[int]:
        start = (self._call.number * 1009 + rank * 211 + self._index * 53) % (len(_NOISE) - _PERIOD)
        return _NOISE[start : start + _PERIOD]

    def _repeat(self, period: list[int], first_row: int, rows: int) -> bytes:
        turn, count = first_row * self.columns % _PERIOD, rows * self.columns
        turned = period[turn:] + period[:turn]
        return pack(self.dtype, turned) * (count // _PERIOD) + pack(self.dtype, turned[: count % _PERIOD])

    def input_of(self, rank: int) -> bytes:
        call, rows = self._call, self._rows
        if call.kind == "allgather":
            rows = (call.number + rank * 7919) % (rows // len(call.members) + 2)
        elif call.kind == "alltoall":
            rows = sum(_splits(call, rank))
        return self._repeat(self._period(rank), 0, rows)

    def right_result(self, present: tuple[int, ...]) -> bytes:
        call = self._call
        own = call.members.index(hvd.rank())
        if call.kind == "broadcast":
            return self.input_of(call.root)
        if call.kind == "allgather":
            return b"".join(map(self.input_of, present))
        if call.kind == "alltoall":
            splits = {rank: _splits(call, rank) for rank in present}
            parts = (self._repeat(self._period(r), sum(rows[:own]), rows[own]) for r, rows in splits.items())
            return b"".join(parts)
        reduced = list(map(_REDUCE[call.op], zip(*map(self._period, present))))
        if call.kind == "allreduce":
            return self._repeat(reduced, 0, self._rows)
        share, extra = divmod(self._rows, len(present))
        return self._repeat(reduced, own * share + min(own, extra), share + (own < extra))


class Request:
    """A call of this rank. `present` are the members that have not joined."""

    def __init__(self, call: Call, set_id: int, blocking: bool, present: tuple[int, ...] = ()) -> None:
        self._call = call
        self._set_id = set_id
        self._present = present or call.members
        self._tensors = [_Tensor(call, index) for index in range(len(call.tensors))]
        step = 2 if (call.number + hvd.rank()) % 7 == 0 else 1
        contents = [(tensor.dtype, tensor.columns, tensor.input_of(hvd.rank())) for tensor in self._tensors]
        self._inputs = [Matrix(*content, step) for content in contents]
        self._keeps_shape = call.kind in ("allreduce", "broadcast")
        self._outputs = None
        if self._keeps_shape and not call.in_place:
            self._outputs = [Matrix(dtype, columns, b"c" * len(data)) for dtype, columns, data in contents]
        self._pending = None if blocking else self._submit(wait=False)

    def _submit(self, wait: bool):
        call = self._call
        splits = _splits(call, hvd.rank()) if call.kind == "alltoall" else None
        details = {"name": call.name, "op": call.op, "root": call.root, "splits": splits}
        return submit(call.kind, self._inputs, self._outputs, wait=wait, set_id=self._set_id, **details)

    def poll(self) -> bool:
        return self._pending.poll()

    def finish(self) -> None:
        call = self._call
        try:
            made = self._submit(wait=True) if self._pending is None else self._pending.wait()
        except hvd.HorovodInternalError as error:
            if call.dissenter is not None and "ranks disagree on the shape" in str(error):
                return
            raise
        if call.dissenter is not None:
            raise WrongResultError(f"no error for {call}")
        results = inputs = [matrix.release() for matrix in self._inputs]
        if self._outputs:
            results = [matrix.release() for matrix in self._outputs]
        elif not self._keeps_shape:
            results = list(map(content_of, made[: len(inputs)]))
        if results != [tensor.right_result(self._present) for tensor in self._tensors]:
            raise WrongResultError(f"a wrong result from {call}")
        if results is not inputs and inputs != [tensor.input_of(hvd.rank()) for tensor in self._tensors]:
            raise WrongResultError(f"an input was changed by {call}")
