"""Collectives as calls of hvdcpp's handlers in XLA: under jit_compile, and for tensors on a GPU."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from packaging.version import Version

from hvdcpp import _native
from hvdcpp._core.process_sets import process_set_with_id
from hvdcpp.tensorflow._call import Call, as_node_name
from hvdcpp.tensorflow._ops import library_path
from hvdcpp.tensorflow._stablehlo import Module, Rows

# The oldest calling convention of XlaCallModule that all versions with the FFI take.
_VERSION = 9

# For each graph, the name of the token that its last call has returned.
_last_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_in_compiled_gradient = contextvars.ContextVar("in_compiled_gradient", default=False)


@functools.cache
def has_ffi() -> bool:
    """Registers the handlers, if this TensorFlow has XLA's foreign function interface."""
    if Version(tf.__version__).release < (2, 19):
        return False  # Where these export it at all, it is an early form that the handlers do not know.
    libraries = "libtensorflow_cc.so.2", "libtensorflow_framework.so.2"
    return any(_native.register_xla_handlers(library_path(name)) for name in libraries)


has_ffi()  # A SavedModel may call the handlers with nothing traced in this process.


@functools.cache
def _sees_gpu() -> bool:
    # A list of logical devices would start them, and scripts choose their GPU after init().
    return bool(tf.config.get_visible_devices("GPU"))


def is_compiling() -> bool:
    """Whether a function with jit_compile=True is being traced."""
    if tf.executing_eagerly():
        return False
    return _in_compiled_gradient.get() or tf.__internal__.get_enclosing_xla_context() is not None


@contextlib.contextmanager
def tracing_gradient(is_compiled: bool) -> Iterator[None]:
    """TensorFlow compiles the gradient of a compiled function too, but does not say so while it traces it."""
    before = _in_compiled_gradient.set(is_compiled)
    try:
        yield
    finally:
        _in_compiled_gradient.reset(before)


def _is_on_gpu(tensor: Any) -> bool:
    """A node with no device yet goes to a GPU, if there is one. TensorFlow keeps int32 in host memory."""
    return _sees_gpu() and "CPU" not in tensor.device.upper() and tensor.dtype != tf.int32


def beside(tensors: list[Any]) -> Any:
    """Keeps a kernel on the CPU if its tensors are there. On a GPU it would warn of copies for nothing."""
    are_on_host = _sees_gpu() and not is_compiling() and not any(map(_is_on_gpu, tensors))
    return tf.device("CPU:0") if are_on_host else contextlib.nullcontext()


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
        return call.name or ""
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


def _custom_call(target: str, tensors: list[Any], rows: Rows | None, **attributes: object) -> list[Any]:
    """The results and a token. XLA keeps no order but that of data, so each call takes the last token."""
    from tensorflow.compiler.tf2xla.python import xla

    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    last = None if graph is None else _last_tokens.get(graph)
    arguments = [*tensors, tf.zeros([]) if graph is None or last is None else graph.get_tensor_by_name(last)]
    module = Module(arguments)
    module.call(target, rows, blocking=int(tf.executing_eagerly()), **attributes)
    results = xla.call_module(
        arguments,
        version=_VERSION,
        module=module.text(),
        Tout=module.result_dtypes,
        Sout=module.result_shapes,
        platforms=["CPU", "CUDA"],
    )
    if graph is not None:
        _last_tokens[graph] = tf.stop_gradient(results[-1]).name
    return list(results)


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
    keeps_shape = call.kind in (_native.ALLREDUCE, _native.BROADCAST)
    members = process_set_with_id(call.process_set).ranks
    if call.kind == _native.ALLTOALL and tensors.pop().shape != [0]:
        raise NotImplementedError(
            "alltoall cannot take splits under jit_compile, since XLA must know the result's shape "
            "beforehand. Leave them out for equal parts, or call it outside the compiled function."
        )
    if call.kind == _native.ALLGATHER:
        tensors = [tensor[None] if tensor.shape.rank == 0 else tensor for tensor in tensors]
    if not keeps_shape and any(t.shape.rank == 0 for t in tensors):
        raise ValueError(f"{call.name}: a scalar has no first dimension to work along. Reshape it to [1].")
    if call.kind in (_native.ALLGATHER, _native.ALLTOALL):
        terms += f"the number of rows, which jit_compile needs alike\n{[t.shape[0] for t in tensors]}\n"
    *results, _ = _custom_call(
        "hvdcpp_collective",
        tensors,
        _rows_of_result(call),
        kind=call.kind,
        name=call.name,
        process_set=call.process_set,
        op=int(call.op),
        prescale=call.prescale,
        postscale=call.postscale,
        root=call.root,
        compression=call.compression,
        terms=terms,
        **({} if keeps_shape else {"members": members}),
    )
    if call.kind != _native.ALLTOALL:
        return results
    return [*results, tf.fill([len(members)], tf.shape(tensors[0])[0] // len(members))]


def compare(name: str, weights: list[Any], labels: str, process_set: int) -> Any:
    """As `_ops.compare`."""
    unique = name if tf.executing_eagerly() else _unique_in_graph(as_node_name(name))
    return _custom_call(
        "hvdcpp_check_replicas", weights, None, name=unique, process_set=process_set, labels=labels
    )[0]
