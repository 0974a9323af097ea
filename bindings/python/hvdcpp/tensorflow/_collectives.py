"""The collectives and the queries, with Horovod's signatures."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdcpp import _core, _native
from hvdcpp._core import Adasum, Average, ProcessSet, Sum, global_process_set, id_of
from hvdcpp._core.compression import Compressor, NoneCompressor, compressed, is_int8
from hvdcpp._core.ops import BitwiseXor, op_from, read_op
from hvdcpp.tensorflow import _ops, _xla
from hvdcpp.tensorflow._call import Call, name_part
from hvdcpp.tensorflow._dispatch import launch, query


def on_device(device: str) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


def _as_list(tensors: Iterable[Any]) -> list[Any]:
    if tf.is_tensor(tensors):
        raise ValueError("a grouped call takes a list of tensors, not one tensor. Pass [tensor].")
    return list(tensors)


def _factor(value: Any, subject: str) -> float:
    try:
        return float(value)
    except TypeError:
        raise ValueError(
            f"{subject} is {value!r}. Pass a number, or multiply the tensor by it yourself."
        ) from None


def reduction(
    kind: int, name: str | None, process_set: ProcessSet, ignore_name_scope: bool, op: int, *factors: float
) -> Call:
    """A checked call that reduces. `factors` are the prescale and the postscale factor."""
    op = read_op(op)
    if not Average <= op <= BitwiseXor:
        raise ValueError(f"op is {op}. Use hvd.Average, Sum, Adasum, Min, Max or Product.")
    if op == Adasum and kind == _native.ALLREDUCE:
        _core.check_adasum(process_set, False)
    prescale, postscale = map(_factor, factors, ("prescale_factor", "postscale_factor"))
    return Call(kind, name, id_of(process_set), ignore_name_scope, op, prescale, postscale)


def _launch_compressed(call: Call, tensors: list[Any], compression: Compressor) -> list[Any]:
    if is_int8(compression) and call.kind == _native.ALLREDUCE:
        return launch(call._replace(compression=_native.AS_INT8), tensors)
    return compressed(compression, tensors, lambda inputs: launch(call, inputs))


def _reduce_slices(call: Call, slices: list[Any]) -> list[Any]:
    """The sum of sparse tensors is all of their rows, joined."""
    if call.op not in (Average, Sum):
        raise NotImplementedError(
            "tf.IndexedSlices can be reduced only with Average and Sum. For another op, make them dense "
            "with tf.convert_to_tensor() or sparse_as_dense=True."
        )
    if call.prescale != 1.0 or call.postscale != 1.0:
        raise NotImplementedError(
            "tf.IndexedSlices take no prescale_factor or postscale_factor. Scale their values yourself, or "
            "make them dense with tf.convert_to_tensor() or sparse_as_dense=True."
        )
    gather = call._replace(kind=_native.ALLGATHER, op=Sum, tolerates_join=True)
    joined = launch(gather, [part for one in slices for part in (one.values, one.indices)])
    values = joined[::2]
    if call.op == Average:
        size = query(_ops.SIZE, call.process_set, None)
        values = [rows / tf.cast(size, rows.dtype) for rows in values]
    return list(map(tf.IndexedSlices, values, joined[1::2], [one.dense_shape for one in slices]))


def reduce_all(
    call: Call,
    tensors: list[Any],
    compression: Compressor,
    device_dense: str,
    device_sparse: str,
    predivide: float = 1.0,
) -> list[Any]:
    """The all-reduce of dense and sparse tensors: one request for each of the two sorts.

    `predivide` keeps a sum in range. Sparse tensors are only joined, so they do not need it.
    """
    slices = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    if slices:
        with on_device(device_sparse):
            slices = _reduce_slices(call._replace(name=name_part(call.name, "sparse")), slices)
    call = call._replace(prescale=call.prescale / predivide, postscale=call.postscale * predivide)
    with on_device(device_dense):
        dense = _launch_compressed(call, dense, compression)
    sorts = iter(dense), iter(slices)
    return [next(sorts[isinstance(tensor, tf.IndexedSlices)]) for tensor in tensors]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the reduction of `tensor` over the ranks; by default the average.

    Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`.
    tf.IndexedSlices come back as such, with the rows of all ranks.
    """
    op = op_from(average, op)
    call = reduction(
        _native.ALLREDUCE, name, process_set, ignore_name_scope, op, prescale_factor, postscale_factor
    )
    return reduce_all(call, [tensor], compression, device_dense, device_sparse)[0]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors as one operation. They may differ in dtype, and some may be sparse."""
    op = op_from(average, op)
    call = reduction(
        _native.ALLREDUCE, name, process_set, ignore_name_scope, op, prescale_factor, postscale_factor
    )
    return reduce_all(call, _as_list(tensors), compression, device_dense, device_sparse)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Join the ranks' tensors along dimension 0, in which they may differ. A scalar is one row."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of several tensors as one operation."""
    return launch(Call(_native.ALLGATHER, name, id_of(process_set), ignore_name_scope), _as_list(tensors))


def broadcast_call(root_rank: int, name: str | None, process_set: ProcessSet) -> Call:
    try:
        root = operator.index(root_rank)
    except TypeError:
        raise ValueError(f"root_rank is {root_rank!r}. Pass the global rank of a member.") from None
    return Call(_native.BROADCAST, name, id_of(process_set), root=root)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `tensor`. `root_rank` is a global rank, in a process set too."""
    call = broadcast_call(root_rank, name, process_set)
    return launch(call._replace(ignore_name_scope=ignore_name_scope), [tensor])[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[m]` rows to member m, or equal parts, and join what arrives.

    With `splits`, it also returns how many rows came from each member, as int32.
    """
    counts = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int64)
    if not counts.dtype.is_integer:
        raise ValueError(f"splits must hold whole numbers of rows, but it is {splits!r}.")
    call = Call(_native.ALLTOALL, name, id_of(process_set), ignore_name_scope)
    output, received = launch(call, [tensor, tf.cast(counts, tf.int64)])
    return output if splits is None else (output, received)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Return this rank's rows of the reduction. The first ranks get any rows that are left over."""
    call = reduction(
        _native.REDUCESCATTER, name, process_set, ignore_name_scope, op, prescale_factor, postscale_factor
    )
    with on_device(device_dense):
        return _launch_compressed(call, [tensor], compression)[0]


def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
) -> list[Any]:
    """`reducescatter` of several tensors as one operation."""
    call = reduction(_native.REDUCESCATTER, name, process_set, False, op, prescale_factor, postscale_factor)
    with on_device(device_dense):
        return _launch_compressed(call, _as_list(tensors), compression)


def join() -> Any:
    """Declare that this rank has no more data, and wait until all have. Returns the last rank to join.

    Meanwhile this rank adds nothing to the others' all-reduces, and Average still divides by the full size.
    """
    if _xla.is_compiling():
        raise NotImplementedError("join() cannot run under jit_compile. Call it after the compiled function.")
    return _ops.join()


def rank_op(name: str | None = None) -> Any:
    """`rank()` as an int32 scalar that is read when the graph runs."""
    return query(_ops.RANK, 0, name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set, as an int32 scalar that is read when the graph runs."""
    return query(_ops.SIZE, process_set_id, name)


def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()` as an int32 scalar that is read when the graph runs."""
    return query(_ops.LOCAL_RANK, 0, name)


def local_size_op(name: str | None = None) -> Any:
    """`local_size()` as an int32 scalar that is read when the graph runs."""
    return query(_ops.LOCAL_SIZE, 0, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the set when the graph runs, else 0; -1 before `init`, -2 for an unknown set."""
    return query(_ops.INCLUDED, process_set_id, name)
