"""Keeps apart the collectives of an inner function or a loop that a graph runs several times.

These are traced once, so all runs would send the same names, perhaps at the same time. TensorFlow has no
callback for defining or calling a function, so two of its own functions are wrapped.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function

_MUST_COMPILE = "_XlaMustCompile"
_NAME_IN_MODULE = re.compile(rb'custom_call @hvdcpp_.* name = "([^"]*)"')


def _nodes_of(function: str) -> Any:
    is_known = context.context().has_function(function)
    return context.get_function_def(function).node_def if is_known else []


def _callees(node: Any) -> Iterator[str]:
    """The functions of a call or of a loop, or the branches of a condition."""
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


@functools.cache
def _has_kernels(function: str) -> bool:
    return any(map(_runs_kernels, _nodes_of(function)))


def _runs_kernels(node: Any) -> bool:
    return node.op.startswith("Hvdcpp") or any(map(_has_kernels, _callees(node)))


@functools.cache
def _xla_names_of(function: str) -> Counter[bytes]:
    return _count_xla_names(_nodes_of(function))


def _count_xla_names(nodes: Iterable[Any]) -> Counter[bytes]:
    """How many calls of each name may be open at once. Tokens order a graph's own, and one branch runs."""
    own: set[bytes] = set()
    inner: Counter[bytes] = Counter()
    for node in nodes:
        if node.op == "XlaCallModule":
            own.update(_NAME_IN_MODULE.findall(node.attr["module"].s))
        inner.update(functools.reduce(operator.or_, map(_xla_names_of, _callees(node)), Counter()))
    return inner + Counter(own)


def _refuse_repeated(names: Counter[bytes]) -> None:
    for escaped, count in names.items():
        if count > 1:
            name = bytes.fromhex(escaped.decode().replace("\\", "")).decode()
            raise ValueError(
                f"the collective '{name}' is in an inner tf.function that is called more than once, or in "
                "two of them. XLA may run such calls at the same time, and they would meet the wrong "
                "partners. Leave tf.function off the inner function, or call it in a tf.while_loop."
            )


def _order_compiled_calls(graph: Any) -> None:
    """Each op waits for the last one with the same names. tf.function does not order compiled calls."""
    last: dict[bytes, Any] = {}
    for op in graph.get_operations():
        names = _count_xla_names([op.node_def])
        op._add_control_inputs({last[name] for name in names if name in last})
        last.update(dict.fromkeys(names, op))


def _finish_with_body(graph: Any) -> None:
    """Makes a loop's iteration wait for its collectives. In a v1 graph, the next would overlap with it."""
    awaited = set(graph.control_outputs)
    graph.control_outputs += [
        op for op in graph.get_operations() if op not in awaited and _runs_kernels(op.node_def)
    ]


def _check_session_graph(graph: Any) -> None:
    """A v1 graph holds the calls of many runs, so one cannot be made to wait for another."""
    nodes = []
    while graph is not None:
        nodes += [op.node_def for op in graph.get_operations()]
        graph = getattr(graph, "outer_graph", None)
    _refuse_repeated(_count_xla_names(nodes))


def watch_functions() -> None:
    add_call, define = atomic_function.make_call_op_in_graph, atomic_function.from_func_graph

    def add_call_with_own_names(function: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = add_call(function, *args, **kwargs)
        graph, name = tf.compat.v1.get_default_graph(), tf.compat.as_str(function.name)
        if _has_kernels(name):
            # Inlining puts the call's name before those of the nodes. A session inlines only on request.
            call = outputs[0].op if outputs else graph.get_operations()[-1]
            call._set_attr("_lower_as_multi_device_function", tf.compat.v1.AttrValue(b=True))
        if not tf.compat.v1.executing_eagerly_outside_functions() and _xla_names_of(name):
            _check_session_graph(graph)
        return outputs

    def define_checked(name: Any, graph: Any, attrs: Any, *args: Any, **kwargs: Any) -> Any:
        if any(_xla_names_of(tf.compat.as_str(callee)) for callee in graph._functions):
            _order_compiled_calls(graph)
        if getattr(graph, "is_control_flow_graph", False):
            _finish_with_body(graph)
        function = define(name, graph, attrs, *args, **kwargs)
        if _MUST_COMPILE in (attrs or ()) and function.cached_definition.attr[_MUST_COMPILE].b:
            _refuse_repeated(_count_xla_names(function.cached_definition.node_def))
        return function

    atomic_function.make_call_op_in_graph = add_call_with_own_names
    atomic_function.from_func_graph = define_checked
