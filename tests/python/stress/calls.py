"""Makes a scenario's calls, and checks each result against one that the rank works out alone."""

from __future__ import annotations

import functools
import operator
import random

import numpy as np

import hvdcpp.numpy as hvd
from hvdcpp import _native
from hvdcpp.numpy._arrays import collectives
from stress.scenario import Call

# An input repeats after so many elements. It is prime, so a chunk in the wrong place is still wrong.
_PERIOD = 127
# Small enough for the sum of eight to be exact in every dtype.
_NOISE = [byte >> 3 for byte in random.Random(0).randbytes(4099 + _PERIOD)]
_COMBINE = {
    "sum": operator.add, "min": min, "max": max,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
}  # fmt: skip
OPS = dict(zip(_COMBINE, (hvd.Sum, hvd.Min, hvd.Max, hvd.BitwiseAnd, hvd.BitwiseOr, hvd.BitwiseXor)))


class WrongResultError(AssertionError):
    pass


def pack(dtype: str, values: list[int]) -> bytes:
    return np.array(values, dtype).tobytes()


def _matrix(dtype: str, columns: int, content: bytes, step: int) -> np.ndarray:
    """With a `step` of 2 there is a gap after each element."""
    values = np.frombuffer(content, dtype).reshape(-1, columns)
    return values.repeat(step, axis=1)[:, ::step]


def _splits(call: Call, rank: int) -> list[int]:
    """The rows that `rank` addresses to each member in an alltoall or a scatter."""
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
        if call.kind in ("allgather", "gather"):
            rows = (call.number + rank * 7919) % (rows // len(call.members) + 2)
        elif call.kind in ("alltoall", "scatter"):
            rows = sum(_splits(call, rank))
        return self._repeat(self._period(rank), 0, rows)

    def right_result(self, present: tuple[int, ...]) -> bytes:
        call = self._call
        own = call.members.index(hvd.rank())
        if call.kind == "broadcast":
            return self.input_of(call.root)
        if call.kind in ("reduce", "gather") and hvd.rank() != call.root:
            return b""
        if call.kind in ("allgather", "gather"):
            return b"".join(map(self.input_of, present))
        if call.kind in ("alltoall", "scatter"):
            splits = {
                rank: _splits(call, rank) for rank in present if call.kind == "alltoall" or rank == call.root
            }
            parts = (self._repeat(self._period(r), sum(rows[:own]), rows[own]) for r, rows in splits.items())
            return b"".join(parts)
        reduced = [functools.reduce(_COMBINE[call.op], terms) for terms in zip(*map(self._period, present))]
        if call.kind in ("allreduce", "reduce"):
            return self._repeat(reduced, 0, self._rows)
        share, extra = divmod(self._rows, len(present))
        return self._repeat(reduced, own * share + min(own, extra), share + (own < extra))


class Request:
    """A call of this rank. `present` are the members that have not joined."""

    def __init__(
        self, call: Call, process_set: hvd.ProcessSet, blocking: bool, present: tuple[int, ...] = ()
    ) -> None:
        self._call = call
        self._process_set = process_set
        self._present = present or call.members
        self._tensors = [_Tensor(call, index) for index in range(len(call.tensors))]
        step = 2 if (call.number + hvd.rank()) % 7 == 0 else 1
        contents = [(tensor.dtype, tensor.columns, tensor.input_of(hvd.rank())) for tensor in self._tensors]
        self._inputs = [_matrix(*content, step) for content in contents]
        self._in_place = call.in_place and call.kind in ("allreduce", "broadcast", "reduce")
        self._out = None
        if not self._in_place and (call.number + hvd.rank()) % 3 == 0:
            self._out = [
                _matrix(tensor.dtype, tensor.columns, bytes(len(tensor.right_result(self._present))), step)
                for tensor in self._tensors
            ]
        self._handle = None if blocking else self._submit(_native.ASYNC)

    def _submit(self, form: int):
        # The public functions have no grouped broadcast, so this calls the method beneath them.
        call = self._call
        has_splits = call.kind == "alltoall" or (call.kind == "scatter" and hvd.rank() == call.root)
        return collectives.submit(
            form | (_native.IN_PLACE if self._in_place else 0),
            getattr(_native, call.kind.upper()),
            self._inputs,
            call.name,
            self._process_set,
            OPS[call.op],
            out=self._out,
            root=call.root,
            splits=_splits(call, hvd.rank()) if has_splits else None,
        )

    def poll(self) -> bool:
        return hvd.poll(self._handle)

    def finish(self) -> None:
        call = self._call
        try:
            made = self._submit(_native.WAIT) if self._handle is None else hvd.synchronize(self._handle)
        except hvd.HorovodInternalError as error:
            if call.dissenter is not None and "ranks disagree on the shape" in str(error):
                return
            raise
        if call.dissenter is not None:
            raise WrongResultError(f"no error for {call}")
        inputs = [matrix.tobytes() for matrix in self._inputs]
        is_written = self._in_place and (call.kind != "reduce" or hvd.rank() == call.root)
        if is_written:
            results = inputs
        elif self._in_place:
            results = [b""]
        else:
            # An alltoall's received splits follow its result.
            results = [b"" if matrix is None else matrix.tobytes() for matrix in made[: len(inputs)]]
        if results != [tensor.right_result(self._present) for tensor in self._tensors]:
            raise WrongResultError(f"a wrong result from {call}")
        if not is_written and inputs != [tensor.input_of(hvd.rank()) for tensor in self._tensors]:
            raise WrongResultError(f"an input was changed by {call}")


class Shift:
    """This rank's send and receive in a shift. It has the methods of `Request`."""

    def __init__(self, call: Call, process_set: hvd.ProcessSet, blocking: bool) -> None:
        self._call = call
        self._tensor = tensor = _Tensor(call, 0)
        members, distance = call.members, call.members.index(call.root)
        own = members.index(hvd.rank())
        self._sender = members[own - distance]
        # Tags repeat as names do, but a receive from any source needs a tag that no later call has.
        is_from_any = call.number % 3 == 0
        tag = 1000 + call.number if is_from_any else int(call.name.partition(".")[2] or 999)
        content = tensor.input_of(hvd.rank())
        sent, self._buffer = (
            _matrix(tensor.dtype, tensor.columns, data, 2 if (call.number + own) % modulus == 0 else 1)
            for data, modulus in [(content, 5), (bytes(len(content)), 7)]
        )
        self._receive = (self._buffer, None if is_from_any else self._sender, tag, process_set)
        self._send = hvd.send_async(sent, members[(own + distance) % len(members)], tag, process_set)
        self._handle = None if blocking else hvd.recv_async(*self._receive)

    def poll(self) -> bool:
        return hvd.poll(self._handle) and hvd.poll(self._send)

    def finish(self) -> None:
        sender = hvd.recv(*self._receive) if self._handle is None else hvd.synchronize(self._handle)
        hvd.synchronize(self._send)
        if (sender, self._buffer.tobytes()) != (self._sender, self._tensor.input_of(self._sender)):
            raise WrongResultError(f"a wrong result from {self._call}")
