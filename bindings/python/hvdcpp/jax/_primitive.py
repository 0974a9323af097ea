"""The five collectives as one primitive of JAX, with its shapes and its rules for derivatives and `vmap`."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from hvdcpp._core import Adasum, Average, Sum
from hvdcpp._native import ALLGATHER, ALLREDUCE, ALLTOALL, AS_IS, BROADCAST, REDUCESCATTER
from hvdcpp.jax._compat import ordered_custom_call
from hvdcpp.jax._custom_calls import ordered_primitive

ROWS_SUBJECT = "the number of rows, which under jit must be equal"
_LONGEST_TERM = 200


@dataclass(frozen=True)
class Call:
    """All of a collective but its arrays."""

    kind: int
    name: str
    set_id: int
    members: tuple[int, ...]
    # This rank's index in `members`.
    place: int
    # The paths of the pytree's leaves.
    paths: str
    # Whether the program stays right for other members, which a derivative inherits from its call.
    fits_any_members: bool
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    compression: int = AS_IS
    # Of an allgather: for each array, the rows that each member has. None if all have equally many.
    rows: tuple[tuple[int, ...], ...] | None = None
    # Of an alltoall: the rows that go to each member, and that come from each. None for equal parts.
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # Keeps a derivative from meeting a call that only looks like it.
    computes: str = "a value"

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if self.kind == ALLTOALL and not arrays:  # The runtime has no empty form of this one.
            return []
        return list(_collective.bind(*arrays, call=self))

    def shares(self, rows: int) -> tuple[int, ...]:
        """How a reducescatter divides `rows` among the members."""
        share, left = divmod(rows, len(self.members))
        return tuple(share + (place < left) for place in range(len(self.members)))


def _result_shape(call: Call, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    if call.kind == ALLGATHER:
        return (shape[0] * len(call.members) if call.rows is None else sum(call.rows[index]), *shape[1:])
    if call.kind == REDUCESCATTER:
        return (call.shares(shape[0])[call.place], *shape[1:])
    return shape if call.splits is None else (sum(call.splits[1]), *shape[1:])


def _results(*avals: Any, call: Call) -> list[Any]:
    return [jax.core.ShapedArray(_result_shape(call, i, a.shape), a.dtype) for i, a in enumerate(avals)]


def _one_short_line(text: str) -> str:
    line = " ".join(text.splitlines())
    if len(line) <= _LONGEST_TERM:
        return line
    return f"{line[:_LONGEST_TERM]}... (checksum {zlib.crc32(line.encode()):08x})"


def _terms(call: Call, avals: Sequence[Any]) -> str:
    """What the ranks must agree on, beyond what the runtime compares for every collective."""
    terms = {"the leaves of the pytree": call.paths, "what the call computes": call.computes}
    if call.kind in (ALLGATHER, ALLTOALL) and call.splits is None:
        terms[ROWS_SUBJECT] = ", ".join(map(str, call.rows or [aval.shape[0] for aval in avals]))
    return "".join(f"{subject}\n{_one_short_line(value)}\n" for subject, value in terms.items())


def _lower(ctx: Any, *operands: Any, call: Call) -> Sequence[Any]:
    attributes = {
        "kind": np.int64(call.kind),
        "name": call.name,
        "process_set": np.int64(call.set_id),
        "op": np.int64(call.op),
        "prescale": np.float64(call.prescale),
        "postscale": np.float64(call.postscale),
        "root": np.int64(call.root),
        "compression": np.int64(call.compression),
        "terms": _terms(call, ctx.avals_in),
    }
    if not call.fits_any_members:
        attributes["members"] = np.array(call.members, np.int64)
        attributes["rank"] = np.int64(call.members[call.place])
    if call.splits is not None:
        attributes["splits"] = np.array(call.splits[0], np.int64)
    return ordered_custom_call(
        ctx,
        "hvdcpp_collective",
        operands,
        attributes,
        in_place=call.kind == ALLREDUCE,
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    if call.op not in (Average, Sum):
        raise ValueError(
            "allreduce has a derivative only with op=Average or op=Sum. Pass its input through "
            "jax.lax.stop_gradient, or allgather the values and reduce them with jax.numpy."
        )
    # A rank on which this call's input is a constant will send no derivative, and so must not be met.
    results = replace(call, computes=f"{call.computes}, to be differentiated").run(primals)
    # Ranks may differ in which tangents are known to be zero, so all send every one that could be nonzero.
    sent = [i for i, primal in enumerate(primals) if jnp.issubdtype(primal.dtype, jnp.inexact)]
    linear = replace(
        call,
        compression=AS_IS,
        rows=call.rows and tuple(call.rows[i] for i in sent),
        computes=f"the tangent of {call.computes}",
    )
    received = dict(zip(sent, linear.run([ad.instantiate_zeros(tangents[i]) for i in sent])))
    return results, [
        received[i] if i in received else ad.Zero(jax.core.ShapedArray(result.shape, jax.dtypes.float0))
        for i, result in enumerate(results)
    ]


def _adjoint(call: Call, cotangents: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
    """The transpose of the linear map from all ranks' inputs, of these `shapes`, to all ranks' results."""
    if call.kind == ALLREDUCE:
        return call.run(cotangents)
    if call.kind == ALLTOALL:
        return replace(call, splits=call.splits and call.splits[::-1]).run(cotangents)
    if call.kind == REDUCESCATTER:
        factor = call.prescale * call.postscale / (len(call.members) if call.op == Average else 1)
        rows = tuple(call.shares(shape[0]) for shape in shapes)
        gather = replace(call, kind=ALLGATHER, op=Sum, prescale=1.0, postscale=1.0, rows=rows)
        return gather.run([cotangent * factor for cotangent in cotangents])
    if call.kind == ALLGATHER and call.rows is None:
        return replace(call, kind=REDUCESCATTER).run(cotangents)
    totals = replace(call, kind=ALLREDUCE, rows=None).run(cotangents)
    if call.kind == BROADCAST:
        # Constant zeros would leave this rank out of the calls of a second derivative.
        return [jnp.where(call.members[call.place] == call.root, total, 0) for total in totals]
    starts = [sum(rows[: call.place]) for rows in call.rows or ()]
    return [total[start : start + shape[0]] for total, start, shape in zip(totals, starts, shapes)]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    gradients = _adjoint(
        replace(call, computes=f"the transpose of {call.computes}"),
        [ad.instantiate_zeros(cotangent) for cotangent in cotangents],
        [operand.aval.shape if ad.is_undefined_primal(operand) else operand.shape for operand in operands],
    )
    return [each if ad.is_undefined_primal(operand) else None for each, operand in zip(gradients, operands)]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[Any]]:
    if call.op == Adasum:
        raise ValueError("Adasum weighs each array as a whole, so it cannot be batched. Use jax.lax.map.")
    # Ranks may map different axes, so all put theirs in one place, which must not be that of the rows.
    place = 0 if call.kind in (ALLREDUCE, BROADCAST) else 1
    moved = [array if axis is None else jnp.moveaxis(array, axis, place) for array, axis in zip(arrays, axes)]
    return call.run(moved), [None if axis is None else place for axis in axes]


_collective = ordered_primitive("hvdcpp_collective", _results, _lower)
ad.primitive_jvps[_collective] = _jvp
ad.primitive_transposes[_collective] = _transpose
batching.primitive_batchers[_collective] = _batch
