"""What hvdcpp remembers about variables: their numbers, and which of their gradients are reduced already."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf

from hvdcpp._core import on_shutdown
from hvdcpp.tensorflow._call import backing_variable

_T = TypeVar("_T")

# Ops that pass on a tensor's shape, and not its values.
_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


class ByVariable(Generic[_T]):
    """A dictionary whose keys are variables, which have no hash. An entry goes when its variable does."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _T]] = {}

    def __setitem__(self, variable: Any, value: _T) -> None:
        variable = backing_variable(variable)
        key, entries = id(variable), self._entries
        entries[key] = weakref.ref(variable, lambda _: entries.pop(key, None)), value

    def get(self, variable: Any) -> _T | None:
        entry = self._entries.get(id(backing_variable(variable)))
        return None if entry is None else entry[1]

    def discard(self, variable: Any) -> None:
        self._entries.pop(id(backing_variable(variable)), None)


_numbers: dict[int, tuple[ByVariable[int], Iterator[int]]] = defaultdict(
    lambda: (ByVariable(), itertools.count())
)
on_shutdown(_numbers.clear)


def number_of(variable: Any, process_set: int) -> int:
    """Counts variables in the order in which a set first reduces them. Their names may differ by rank."""
    known, counter = _numbers[process_set]
    number = known.get(variable)
    if number is None:
        number = known[variable] = next(counter)
    return number


# Whether the last reduction of a variable's gradient was traced, and so stands for every run of its graph.
_is_traced: ByVariable[bool] = ByVariable()
# For each graph, the names of its reduced gradients.
_reduced_tensors: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def mark_reduced(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    """Records that these gradients need no reduction any more, whatever is done to them next."""
    for gradient, variable in zip(gradients, variables):
        if gradient is None or not isinstance(backing_variable(variable), tf.Variable):
            continue
        values = _values_of(gradient)
        _is_traced[variable] = tf.is_symbolic_tensor(values)
        if tf.is_symbolic_tensor(values):
            _reduced_tensors.setdefault(values.graph, set()).add(values.name)


def was_reduced(gradients: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
    """For each gradient, whether it comes from a reduced one. An eager reduction counts only once.

    A graph shows where a gradient comes from. Without one, only the variable is known.
    """
    origins = _Origins()
    answers = []
    for gradient, variable in zip(gradients, variables):
        is_traced = _is_traced.get(variable)
        if gradient is None or is_traced is None:
            answers.append(False)
            continue
        answers.append(not tf.is_symbolic_tensor(_values_of(gradient)) or origins.is_reduced(gradient))
        if not is_traced:
            _is_traced.discard(variable)
    return answers


class _Origins:
    """Follows gradients back through a graph, and through those around it."""

    def __init__(self) -> None:
        # Tensors that are known to lead to no gradient that is this rank's alone.
        self._shared: set[int] = set()

    def is_reduced(self, gradient: Any) -> bool:
        """False if a backward pass leads to it by a way that has no reduction."""
        seen: set[int] = set()
        waiting = [_values_of(gradient)]
        while waiting:
            tensor = waiting.pop()
            if id(tensor) in seen or id(tensor) in self._shared or not tf.is_symbolic_tensor(tensor):
                continue
            seen.add(id(tensor))
            op = tensor.op
            if tensor.name in _reduced_tensors.get(op.graph, ()) or op.type in _SHAPE_OPS:
                continue
            if op.type in ("HvdcppAllreduce", "HvdcppAllgather") and not _is_in_backward_pass(op):
                continue
            if _is_in_backward_pass(op):
                return False
            waiting.extend(op.inputs)
            if op.type == "Placeholder":
                waiting.extend(outer for outer, inner in getattr(op.graph, "captures", ()) if inner is tensor)
        self._shared |= seen
        return True


def _is_in_backward_pass(op: Any) -> bool:
    """TensorFlow names the scope of a backward pass, but not a call of a function's gradient."""
    if any(scope.startswith(("gradient_tape", "gradients")) for scope in op.name.split("/")[:-1]):
        return True
    return op.type.endswith("PartitionedCall") and "__backward_" in op.get_attr("f").name
