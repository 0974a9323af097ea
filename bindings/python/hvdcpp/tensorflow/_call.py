"""What a collective is asked to do, apart from its tensors, and how its name is found."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import tensorflow as tf

from hvdcpp import _native
from hvdcpp._core import Sum

# Where a kernel takes its request's name from, numbered as in native/graph/tensorflow_kernels.cpp.
EAGER, NODE, NODE_END = range(3)

OP_TYPES = {
    _native.ALLREDUCE: "HvdcppAllreduce",
    _native.ALLGATHER: "HvdcppAllgather",
    _native.BROADCAST: "HvdcppBroadcast",
    _native.ALLTOALL: "HvdcppAlltoall",
    _native.REDUCESCATTER: "HvdcppReducescatter",
}


class Call(NamedTuple):
    kind: int
    name: str | None
    process_set: int
    ignore_name_scope: bool = False
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    compression: int = _native.AS_IS
    tolerates_join: bool = False
    # Lines in pairs, a subject and its value. Ranks whose values differ get a mismatch.
    terms: str = ""

    def node_name(self, tensors: list[Any]) -> str:
        """The name for a graph. With none from the user it follows the input, and not the order of calls."""
        # A captured eager tensor is named by a counter of the whole process, in which ranks may differ.
        source = re.sub(r"(^|/)\d+(?=[:/_])", r"\1captured", tensors[0].name)
        return as_node_name(self.name or f"{OP_TYPES[self.kind]}_{source}")


def as_node_name(name: str) -> str:
    """`name` with only such characters as a node's name may have, and in no scope of its own."""
    cleaned = re.sub(r"[^A-Za-z0-9_.\-]", "_", name)
    return cleaned if cleaned[0].isalnum() else f".{cleaned}"


def name_part(name: str | None, part: str) -> str | None:
    """The name for one of several requests that a call makes."""
    return f"{name}.{part}" if name else None


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise ValueError(f"name must be a string or None, not {name!r}.")


def as_tensor(value: Any) -> Any:
    """A tensor for `value`. In a graph it is a node, even if `value` is an eager tensor."""
    tensor = tf.convert_to_tensor(value)
    return tensor if tf.executing_eagerly() or tf.is_symbolic_tensor(tensor) else tf.identity(tensor)


def backing_variable(variable: Any) -> Any:
    """The tf.Variable inside a variable of Keras 3. Anything else comes back as it is."""
    if isinstance(variable, (tf.Variable, tf.Tensor)):
        return variable
    # Under mixed precision, `value` may be a cast of the variable.
    inner = getattr(variable, "_value", None)
    return inner if isinstance(inner, tf.Variable) else variable
