"""Collectives as calls of hvdcpp's handlers in XLA: under jit_compile, and for tensors on a GPU."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from hvdcpp import _native
from hvdcpp._core.process_sets import process_set_with_id
from hvdcpp.tensorflow._call import Call, as_node_name
from hvdcpp.tensorflow._ops import library_path
from hvdcpp.tensorflow._stablehlo import Module, Rows

# The oldest calling convention of XlaCallModule that all versions with the FFI take.
_VERSION = 9


@functools.cache
def has_ffi() -> bool:
    """Registers the handlers, if this TensorFlow has XLA's foreign function interface."""
    libraries = "libtensorflow_cc.so.2", "libtensorflow_framework.so.2"
    return any(_native.register_xla_handlers(library_path(name)) for name in libraries)


@functools.cache
def _sees_gpu() -> bool:
    # A list of logical devices would start them, and scripts choose their GPU after init().
    return bool(tf.config.get_visible_devices("GPU"))


def is_compiling() -> bool:
    """Whether a function with jit_compile=True is being traced."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def _is_on_gpu(tensor: Any) -> bool:
    """A node with no device yet goes to a GPU, if there is one. TensorFlow keeps int32 in host memory."""
    return _sees_gpu() and "CPU" not in tensor.device.upper() and tensor.dtype != tf.int32


def takes_weights(tensors: list[Any]) -> bool:
    """Whether XLA is the way for tensors whose shapes stay. Only it tells a handler the stream of a GPU."""
    if is_compiling():
        if has_ffi():
            return True
        raise NotImplementedError(
            f"hvdcpp's collectives cannot run under jit_compile on TensorFlow {tf.__version__}, which lacks "
            "XLA's FFI. Pass jit_compile=False, or install TensorFlow 2.19 or newer."
        )
    return all(_is_on_gpu(tensor) and tensor.shape.rank is not None for tensor in tensors) and has_ffi()


def takes(call: Call, tensors: list[Any]) -> bool:
    """XLA must know the shapes of results beforehand, which rules out uneven rows."""
    has_known_rows = call.kind in (_native.ALLREDUCE, _native.BROADCAST, _native.REDUCESCATTER)
    return (has_known_rows or is_compiling()) and takes_weights(tensors)


def unique_name(call: Call, tensors: list[Any]) -> str:
    if tf.executing_eagerly():
        return call.name or "unnamed"
    return _unique_in_graph(call.node_name(tensors), call.ignore_name_scope)


def _unique_in_graph(name: str, ignore_name_scope: bool = False) -> str:
    """A handler knows no node, so the name includes those of the functions that are being traced."""
    graph = tf.compat.v1.get_default_graph()
    unique: str = graph.unique_name(name)
    if ignore_name_scope:
        return unique.rpartition("/")[2]
    while (outer := getattr(graph, "outer_graph", None)) is not None and outer.building_function:
        # The graphs of branches and of loops are numbered by the process, and ranks may differ in that.
        unique = f"{outer.unique_name(as_node_name(graph.name.rstrip('_0123456789') or 'f'))}/{unique}"
        graph = outer
    return unique


def _run(module: Module, tensors: list[Any]) -> list[Any]:
    from tensorflow.compiler.tf2xla.python import xla

    return list(
        xla.call_module(
            tensors,
            version=_VERSION,
            module=module.text(),
            Tout=module.result_dtypes,
            Sout=module.result_shapes,
            platforms=["CPU", "CUDA"],
        )
    )


def _rows_of_result(call: Call) -> Rows:
    members = process_set_with_id(call.process_set)
    size = len(members.ranks)
    if call.kind == _native.ALLGATHER:
        return Rows(times=size)
    if call.kind == _native.REDUCESCATTER:
        return Rows(plus=size - 1 - (members.rank() or 0), over=size)
    return Rows()


def collective(call: Call, tensors: list[Any]) -> list[Any]:
    """As `_ops.collective`. In an allgather and an alltoall, all ranks must have equally many rows."""
    terms = call.terms
    if call.kind == _native.ALLTOALL and tensors.pop().shape != [0]:
        raise NotImplementedError(
            "alltoall cannot take splits under jit_compile, since XLA must know the result's shape "
            "beforehand. Leave them out for equal parts, or call it outside the compiled function."
        )
    if call.kind == _native.ALLGATHER:
        tensors = [tensor[None] if tensor.shape.rank == 0 else tensor for tensor in tensors]
    if call.kind not in (_native.ALLREDUCE, _native.BROADCAST) and any(t.shape.rank == 0 for t in tensors):
        raise ValueError(f"{call.name}: a scalar has no first dimension to work along. Reshape it to [1].")
    module = Module(tensors)
    if call.kind in (_native.ALLGATHER, _native.ALLTOALL):
        terms += f"the number of rows, which jit_compile needs alike\n{[t.shape[0] for t in tensors]}\n"
    module.call(
        "hvdcpp_collective",
        _rows_of_result(call),
        kind=call.kind,
        name=call.name,
        process_set=call.process_set,
        op=int(call.op),
        prescale=call.prescale,
        postscale=call.postscale,
        root=call.root,
        compression=call.compression,
        terms=terms.rstrip("\n"),
    )
    results = _run(module, tensors)
    if call.kind != _native.ALLTOALL:
        return results
    size = len(process_set_with_id(call.process_set).ranks)
    return [*results, tf.fill([size], tf.shape(tensors[0])[0] // size)]


def compare(name: str, weights: list[Any], labels: str, process_set: int) -> Any:
    """As `_ops.compare`."""
    module = Module(weights)
    unique = name if tf.executing_eagerly() else _unique_in_graph(as_node_name(name))
    module.call("hvdcpp_check_replicas", None, name=unique, process_set=process_set, labels=labels)
    return _run(module, weights)[0]
