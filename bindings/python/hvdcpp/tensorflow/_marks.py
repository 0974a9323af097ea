"""What hvdcpp remembers about variables: their numbers, and which of their gradients are reduced already."""

from __future__ import annotations

import enum
import itertools
import re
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
_BACKWARD_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")


class ByVariable(Generic[_T]):
    """A dictionary whose keys are variables or tensors, which have no hash. An entry goes with its key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _T]] = {}

    def __setitem__(self, variable: Any, value: _T) -> None:
        variable = backing_variable(variable)
        key, entries = id(variable), self._entries
        entries[key] = weakref.ref(variable, lambda _: entries.pop(key, None)), value

    def get(self, variable: Any) -> _T | None:
        entry = self._entries.get(id(backing_variable(variable)))
        return None if entry is None else entry[1]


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


class _Mark(enum.Enum):
    """How a variable's gradient was last reduced."""

    EAGER = enum.auto()  # It holds for one update.
    TRACED = enum.auto()  # It holds for every run of its graph, and so for any number of updates outside.
    PAUSED = enum.auto()  # As TRACED, but the next update follows a plain backward pass.
    SPENT = enum.auto()  # It says nothing about other gradients, as when the graph that reduces also updates.


_marks: ByVariable[_Mark] = ByVariable()
_reduced_eager_tensors: ByVariable[bool] = ByVariable()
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
        _marks[variable] = _Mark.TRACED if tf.is_symbolic_tensor(values) else _Mark.EAGER
        if tf.is_symbolic_tensor(values):
            _reduced_tensors.setdefault(values.graph, set()).add(values.name)
        else:
            _reduced_eager_tensors[values] = True


def mark_backward_pass(variables: Sequence[Any]) -> None:
    """Records that these variables have newer gradients, which nothing has reduced yet."""
    is_eager = tf.executing_eagerly()
    if not is_eager and tf.compat.v1.get_default_graph() in _reduced_tensors:
        return  # The graph makes both sorts, and its reduced ones are the likelier to be applied.
    for variable in variables:
        if (mark := _marks.get(variable)) is not None:
            pauses = is_eager and mark in (_Mark.TRACED, _Mark.PAUSED)
            _marks[variable] = _Mark.PAUSED if pauses else _Mark.SPENT


def was_reduced(gradients: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
    """For each gradient, whether it comes from a reduced one. An eager reduction counts only once.

    A graph shows where a gradient comes from. Without one, the variable's last backward pass decides.
    """
    origins = _Origins()
    answers = []
    for gradient, variable in zip(gradients, variables):
        mark = None if gradient is None else _marks.get(variable)
        origin = _Origin.BACKWARD if mark is None else origins.of(_values_of(gradient))
        holds = mark in (_Mark.EAGER, _Mark.TRACED)
        answers.append(origin == _Origin.REDUCTION or (origin == _Origin.OUTSIDE and holds))
        if mark is None:
            continue
        if tf.is_symbolic_tensor(_values_of(gradient)):
            # Any other mark stays, since TensorFlow traces a function twice if it makes variables.
            if origin == _Origin.REDUCTION and mark != _Mark.EAGER:
                _marks[variable] = _Mark.SPENT
        elif mark in (_Mark.EAGER, _Mark.PAUSED):
            _marks[variable] = _Mark.SPENT if mark == _Mark.EAGER else _Mark.TRACED
    return answers


class _Origin(enum.IntEnum):
    """Where a tensor's values come from. Of several origins, the highest counts."""

    OUTSIDE = 0  # Eager tensors, arguments and variables.
    REDUCTION = 1
    BACKWARD = 2  # A backward pass, with no reduction on the way.


class _Origins:
    """Follows tensors back through a graph, and through those around it."""

    def __init__(self) -> None:
        self._known: dict[int, _Origin] = {}

    def of(self, start: Any) -> _Origin:
        waiting, entered = [start], set()
        while waiting:  # Graphs are too deep for recursion.
            tensor = waiting[-1]
            origin, sources = (self._known[id(tensor)], []) if id(tensor) in self._known else _look_at(tensor)
            if sources and id(tensor) not in entered:
                entered.add(id(tensor))
                waiting.extend(source for source in sources if id(source) not in entered)
                continue
            self._known[id(waiting.pop())] = max([origin, *(self._known.get(id(s), origin) for s in sources)])
        return self._known[id(start)]


def _look_at(tensor: Any) -> tuple[_Origin, list[Any]]:
    """What the tensor's own op says of its origin, and the tensors that may say more."""
    if not tf.is_symbolic_tensor(tensor):
        return _Origin.REDUCTION if _reduced_eager_tensors.get(tensor) else _Origin.OUTSIDE, []
    if tensor.op.type in _SHAPE_OPS:
        return _Origin.OUTSIDE, []
    op = tensor.op
    if tensor.name in _reduced_tensors.get(op.graph, ()):
        return _Origin.REDUCTION, []
    if op.type == "Placeholder":
        captures = getattr(op.graph, "captures", ())
        return _Origin.OUTSIDE, [outer for outer, inner in captures if inner is tensor]
    return (_Origin.BACKWARD, []) if _is_in_backward_pass(op) else (_Origin.OUTSIDE, list(op.inputs))


def _is_in_backward_pass(op: Any) -> bool:
    """TensorFlow names the scope of a backward pass, but not a call of a function's gradient."""
    if _BACKWARD_SCOPE.search(op.name):
        return True
    return op.type.endswith("PartitionedCall") and "__backward_" in op.get_attr("f").name
