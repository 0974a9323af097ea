"""The collectives on pytrees. All leaves travel as one operation, and calls run in program order."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdcpp._core import Adasum, Average, BitwiseXor, check_adasum
from hvdcpp._core.compression import Compressor, NoneCompressor, compressed, is_int8
from hvdcpp._core.ops import read_op
from hvdcpp._core.process_sets import ProcessSet, global_process_set, id_of
from hvdcpp._core.session import session
from hvdcpp._native import ALLGATHER, ALLREDUCE, ALLTOALL, AS_INT8, BROADCAST, REDUCESCATTER
from hvdcpp.jax._errors import CollectiveError
from hvdcpp.jax._leaves import Leaves
from hvdcpp.jax._primitive import ROWS_SUBJECT, Call

_CONSTANT = "It is compiled into the program, so it cannot be a traced value."


def _call_for(kind: int, leaves: Leaves, name: str | None, process_set: ProcessSet) -> Call:
    session()  # It raises before `init`.
    if name is not None and not isinstance(name, str):
        raise ValueError(f"name must be a string or None, not {name!r}.")
    set_id, place = id_of(process_set), process_set.rank()
    assert place is not None
    fits_any_members = kind == ALLREDUCE and process_set is global_process_set
    members, paths = tuple(process_set.ranks), ", ".join(leaves.paths)
    return Call(kind, name or "", set_id, members, place, paths, fits_any_members)


def _factor(factor: float, subject: str) -> float:
    try:
        return float(factor)
    except (TypeError, ValueError):
        raise ValueError(f"{subject} is {factor!r}. Pass a number. {_CONSTANT}") from None


def _reduction(call: Call, op: int, prescale_factor: float, postscale_factor: float) -> Call:
    number = read_op(op)
    if not Average <= number <= BitwiseXor:
        raise ValueError(f"op is {number}. Use one of hvd's, such as hvd.Average or hvd.Sum.")
    return replace(
        call,
        op=number,
        prescale=_factor(prescale_factor, "prescale_factor"),
        postscale=_factor(postscale_factor, "postscale_factor"),
    )


def allreduce(
    tensor: Any,
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = NoneCompressor,
) -> Any:
    """Return the reduction of each leaf of `tensor` over the ranks; by default the average.

    Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`.
    """
    leaves = Leaves(tensor, "allreduce", reduces=True)
    call = _reduction(_call_for(ALLREDUCE, leaves, name, process_set), op, prescale_factor, postscale_factor)
    if call.op == Adasum:
        check_adasum(process_set, on_gpu=jax.default_backend() == "gpu")
    if is_int8(compression):
        call, compression = replace(call, compression=AS_INT8), NoneCompressor
    return leaves.rebuild(compressed(compression, leaves.arrays, call.run))


def reducescatter(
    tensor: Any,
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = NoneCompressor,
) -> Any:
    """Return this rank's rows of the reduction of each leaf. The first ranks get any that are left over."""
    leaves = Leaves(tensor, "reducescatter", reduces=True)
    leaves.require_rows()
    call = _call_for(REDUCESCATTER, leaves, name, process_set)
    call = _reduction(call, op, prescale_factor, postscale_factor)
    return leaves.rebuild(compressed(compression, leaves.arrays, call.run))


def broadcast(
    tensor: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the pytree that `root_rank`, a global rank, has. The others pass one with the same shapes."""
    leaves = Leaves(tensor, "broadcast")
    call = _call_for(BROADCAST, leaves, name, process_set)
    try:
        root = call.members[call.members.index(operator.index(root_rank))]
    except (TypeError, ValueError):
        raise ValueError(
            f"broadcast: invalid root rank {root_rank!r}. Pass the global rank of a member of {process_set}. "
            + _CONSTANT
        ) from None
    return leaves.rebuild(replace(call, root=root).run(leaves.arrays))


def _counts_of_members(call: Call, counts: Sequence[int], title: str) -> list[list[int]]:
    """What each member passes as `counts`. Only an eager call can learn that before it needs the shapes."""
    exchange = replace(call, kind=ALLGATHER, name=f"{call.name or title}.rows")
    [table] = exchange.run([np.array([counts], np.int32)])
    if isinstance(table, jax.core.Tracer):
        raise ValueError(
            f"{title}: the shape of the result depends on the other ranks' splits, so it cannot be traced. "
            "Call it outside jit, or pad the parts to one size and leave splits out."
        )
    members: list[list[int]] = table.tolist()
    return members


def allgather(tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> Any:
    """Concatenate the ranks' arrays along dimension 0, for each leaf of the pytree `tensor`.

    Outside `jit`, the arrays may differ in that dimension. A scalar counts as one row.
    """
    leaves = Leaves(tensor, "allgather")
    call = _call_for(ALLGATHER, leaves, name, process_set)
    arrays = [array if rank else array[None] for array, rank in zip(leaves.arrays, leaves.ranks())]
    # Equal rows are tried first: that takes one exchange, and can meet another rank's call under jit.
    try:
        return leaves.rebuild(call.run(arrays))
    except CollectiveError as error:
        if ROWS_SUBJECT not in str(error):
            raise
    rows = _counts_of_members(call, [len(array) for array in arrays], "allgather")
    return leaves.rebuild(replace(call, rows=tuple(zip(*rows))).run(arrays))


def _read_splits(splits: Iterable[int], leaves: Leaves, members: int) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, splits))
    except TypeError:
        raise ValueError(
            f"splits must hold whole numbers of rows, but it is {splits!r}. {_CONSTANT}"
        ) from None
    rows = min(map(len, leaves.arrays), default=0)
    if len(counts) != members or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"alltoall: splits is {list(counts)}, but it needs {members} counts, none negative, that sum to "
            f"at most the {rows} rows."
        )
    return counts


def alltoall(
    tensor: Any,
    splits: Iterable[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send each member an equal part of each leaf's rows, and join what arrives.

    Outside jit, `splits[m]` rows can go to member m. It then also returns how many came from each member.
    """
    leaves = Leaves(tensor, "alltoall")
    leaves.require_rows()
    call = _call_for(ALLTOALL, leaves, name, process_set)
    members = len(call.members)
    if splits is None:
        for path, array in zip(leaves.paths, leaves.arrays):
            if len(array) % members:
                raise ValueError(
                    f"alltoall: the {len(array)} rows of {path} do not divide among {members} ranks. "
                    "Pad them, or pass splits."
                )
        return leaves.rebuild(call.run(leaves.arrays))
    sent = _read_splits(splits, leaves, members)
    received = tuple(counts[call.place] for counts in _counts_of_members(call, sent, "alltoall"))
    results = replace(call, splits=(sent, received)).run([array[: sum(sent)] for array in leaves.arrays])
    return leaves.rebuild(results), jnp.array(received)
