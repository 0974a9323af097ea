"""Registers hvdcpp's ops with TensorFlow, and runs them or adds them to a graph."""

from __future__ import annotations

import os
import struct
import weakref
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.framework import _pywrap_python_op_gen, op_def_registry

from hvdcpp import _native
from hvdcpp.tensorflow._call import EAGER, NODE, NODE_END, OP_TYPES, Call, as_node_name

# What HvdcppQuery returns, numbered as in native/graph/tensorflow_kernels.h.
RANK, SIZE, LOCAL_RANK, LOCAL_SIZE, INCLUDED = range(5)


def library_path(name: str) -> str:
    return os.path.join(tf.sysconfig.get_lib(), name)


def _register() -> SimpleNamespace:
    """The ops' Python functions, by op type.

    `tf.load_op_library` makes them in the same way, but only for a library that is not loaded yet.
    """
    op_types = _native.register_tensorflow_ops(library_path("libtensorflow_framework.so.2"))
    definitions = op_def_pb2.OpList(op=map(op_def_registry.get, op_types))
    generated: dict[str, Any] = {"__name__": __name__}
    source = _pywrap_python_op_gen.GetPythonWrappers(definitions.SerializeToString())
    # By its path the code counts as hvdcpp's, so that a report names the user's line and not one of these.
    exec(compile(source, f"{__file__} (generated)", "exec"), generated)
    return SimpleNamespace(**{name: generated[f"hvdcpp_{name[6:].lower()}"] for name in op_types})


# Their later calls stay in order, since a rank that is still in join() would answer them with zeros.
_graphs_with_join: weakref.WeakSet[Any] = weakref.WeakSet()

_functions = _register()
# AutoGraph would rewrite all of hvdcpp that a tf.function calls, which takes seconds and gains nothing.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("hvdcpp"), *autograph.CONVERSION_RULES)


def _bits(factor: float) -> int:
    return int(struct.unpack("q", struct.pack("d", factor))[0])


def _factor(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def _run_independently(op: Any) -> None:
    """Lets the op be open together with others. tf.function runs stateful ops one at a time otherwise."""
    manager = getattr(op.graph, "experimental_acd_manager", None)
    if manager is not None and op.graph not in _graphs_with_join:
        manager.run_independently(op)


def collective(call: Call, tensors: list[Any]) -> list[Any]:
    """An alltoall takes a tensor and its splits, and gives a tensor and the received splits."""
    is_eager = tf.executing_eagerly()
    results = getattr(_functions, OP_TYPES[call.kind])(
        *(tensors if call.kind == _native.ALLTOALL else [tensors]),
        kind=call.kind,
        label=call.name or "",
        naming=EAGER if is_eager else NODE_END if call.ignore_name_scope else NODE,
        process_set=call.process_set,
        reduction=int(call.op),
        prescale_bits=_bits(call.prescale),
        postscale_bits=_bits(call.postscale),
        root=call.root,
        compression=call.compression,
        tolerates_join=int(call.tolerates_join),
        terms=call.terms,
        name=None if is_eager else call.node_name(tensors),
    )
    if not is_eager:
        _run_independently(results[0].op)
    return list(results)


def call_of(op: Any) -> Call:
    """The call that `collective` has made this op for."""
    label = op.get_attr("label")
    return Call(
        op.get_attr("kind"),
        label.decode() if isinstance(label, bytes) else label,
        op.get_attr("process_set"),
        op.get_attr("naming") == NODE_END,
        op.get_attr("reduction"),
        _factor(op.get_attr("prescale_bits")),
        _factor(op.get_attr("postscale_bits")),
        op.get_attr("root"),
        op.get_attr("compression"),
    )


def compare(name: str, weights: list[Any], labels: str, process_set: int) -> Any:
    """The replica check. In a graph it returns the op."""
    is_eager = tf.executing_eagerly()
    op = _functions.HvdcppCompare(
        weights,
        label=name,
        naming=EAGER if is_eager else NODE,
        process_set=process_set,
        labels=labels,
        name=as_node_name(name),
    )
    if not is_eager:
        _run_independently(op)
    return op


def join() -> Any:
    """In a function it follows all earlier calls. A v1 graph holds those of many runs, so not there."""
    if not tf.inside_function():
        return _functions.HvdcppJoin()
    graph = tf.compat.v1.get_default_graph()
    _graphs_with_join.add(graph)
    with tf.control_dependencies([op for op in graph.get_operations() if op.op_def.is_stateful]):
        return _functions.HvdcppJoin()


def query(what: int, process_set: int, name: str | None) -> Any:
    value = _functions.HvdcppQuery(query=what, process_set=process_set, name=name)
    if not tf.executing_eagerly():
        _run_independently(value.op)
    return value
