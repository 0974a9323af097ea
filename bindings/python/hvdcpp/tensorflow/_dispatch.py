"""Sends each call to hvdcpp's kernels or to XLA, and gives both the same gradients."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdcpp import _core
from hvdcpp._core.process_sets import process_set_with_id
from hvdcpp._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST
from hvdcpp.tensorflow import _ops, _xla
from hvdcpp.tensorflow._call import OP_TYPES, Call, as_tensor, check_name, name_part
from hvdcpp.tensorflow._functions import watch_functions

watch_functions()

_DTYPES = frozenset(
    {tf.bool, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64}
    | {tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128}
)


def can_send(dtype: Any) -> bool:
    return dtype.base_dtype in _DTYPES


def launch(call: Call, values: list[Any]) -> list[Any]:
    """Runs the call, or adds it to the graph. Every collective on tensors comes through here."""
    check_name(call.name)
    if call.process_set != 0:
        process_set_with_id(call.process_set)  # It raises for an unknown one.
    tensors = [as_tensor(value) for value in values]
    for tensor in tensors:
        if not can_send(tensor.dtype):
            raise ValueError(
                f"hvdcpp.tensorflow cannot send a tensor of {tensor.dtype.name}. Cast it to bool or a "
                "number of 8 bits or more, or send its value with broadcast_object() or allgather_object()."
            )
    if not tensors:
        return []
    if _xla.takes(call, tensors):
        return _launch_in_xla(call, tensors)
    with _xla.beside(tensors):
        return _ops.collective(call, tensors)


def _launch_in_xla(call: Call, tensors: list[Any]) -> list[Any]:
    call = call._replace(name=_xla.unique_name(call, tensors))
    is_compiled = _xla.is_compiling()

    @tf.custom_gradient
    def differentiable(*inputs: Any) -> Any:
        outputs = _xla.collective(call, list(inputs))

        def backward(*gradients: Any) -> list[Any]:
            with _xla.tracing_gradient(is_compiled):
                return _gradients_of(call, list(inputs), outputs, list(gradients))

        return outputs, backward

    return list(differentiable(*tensors))


def query(what: int, process_set: int, name: str | None) -> Any:
    """An int32 scalar that is read when the graph runs. XLA takes its value as it compiles."""
    if not _xla.is_compiling():
        return _ops.query(what, process_set, name)
    with tf.init_scope():
        value = _ops.query(what, process_set, None)
    return tf.constant(int(value), tf.int32, name=name)


def _gradients_of_op(op: Any, *gradients: Any) -> list[Any]:
    call = _ops.call_of(op)
    if tf.is_symbolic_tensor(op.outputs[0]):
        call = call._replace(name=op.outputs[0].op.name)
    return _gradients_of(call, list(op.inputs), list(op.outputs), list(gradients))


for _op_type in OP_TYPES.values():
    tf.RegisterGradient(_op_type)(_gradients_of_op)


def _gradients_of(call: Call, inputs: list[Any], outputs: list[Any], gradients: list[Any]) -> list[Any]:
    """Horovod's gradients. Every rank sends one for each float, so that all make the same call."""
    places = [i for i, tensor in enumerate(inputs) if tensor.dtype.is_floating or tensor.dtype.is_complex]
    results: list[Any] = [None] * len(inputs)
    incoming = [
        tf.zeros_like(outputs[i]) if gradients[i] is None else as_tensor(gradients[i]) for i in places
    ]
    if places:
        backward = call._replace(name=name_part(call.name, "gradient"), tolerates_join=False)
        for i, result in zip(places, _send_back(backward, [inputs[i] for i in places], outputs, incoming)):
            results[i] = result
    return results


def _send_back(call: Call, inputs: list[Any], outputs: list[Any], gradients: list[Any]) -> list[Any]:
    if call.kind == ALLREDUCE:
        return launch(call, gradients)
    if call.kind == ALLTOALL:
        return [_alltoall_gradient(call, inputs[0], gradients[0], outputs[1])]
    plain = Call(ALLREDUCE, call.name, call.process_set, call.ignore_name_scope, _core.Average)
    if call.kind == ALLGATHER:
        return _own_rows(plain, inputs, launch(plain, gradients))
    if call.kind == BROADCAST:
        is_root = tf.equal(query(_ops.RANK, 0, None), call.root)
        return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in launch(plain, gradients)]
    size = query(_ops.SIZE, call.process_set, None) if call.op == _core.Sum else 1
    scaled = [g * (call.prescale * call.postscale) * tf.cast(size, g.dtype) for g in gradients]
    return _with_shapes_of(inputs, launch(plain._replace(kind=ALLGATHER, op=_core.Sum), scaled))


def _with_shapes_of(inputs: list[Any], gradients: list[Any]) -> list[Any]:
    return [tf.ensure_shape(gradient, tensor.shape) for tensor, gradient in zip(inputs, gradients)]


def _own_rows(call: Call, inputs: list[Any], joined: list[Any]) -> list[Any]:
    """This rank's rows of each tensor, where the ranks' `inputs` have been joined."""
    rows = [tf.concat([tf.shape(tensor, tf.int64), [1]], 0)[0] for tensor in inputs]  # A scalar is one row.
    place = process_set_with_id(call.process_set).rank()
    if _xla.is_compiling():
        starts = [count * place for count in rows]
    else:
        counting = call._replace(kind=ALLGATHER, name=name_part(call.name, "rows"), op=_core.Sum)
        starts = tf.unstack(tf.reduce_sum(launch(counting, [tf.stack(rows)[None]])[0][:place], 0), len(rows))
    return [
        tf.reshape(whole[start : start + count], tf.shape(tensor))
        for tensor, whole, start, count in zip(inputs, joined, starts, rows)
    ]


def _alltoall_gradient(call: Call, tensor: Any, gradient: Any, received_splits: Any) -> Any:
    if _xla.is_compiling():
        return launch(call, [gradient, tf.zeros([0], tf.int64)])[0]
    returned = launch(call, [gradient, tf.cast(received_splits, tf.int64)])[0]
    unsent = tf.zeros_like(tensor[tf.shape(returned)[0] :], returned.dtype)  # The splits may leave rows over.
    return tf.ensure_shape(tf.concat([returned, unsent], 0), tensor.shape)
