"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import tensorflow as tf

from hvdcpp import _core
from hvdcpp._elastic import peers
from hvdcpp._elastic import state as _state
from hvdcpp._elastic.commits import Parts
from hvdcpp._elastic.saved import Saved
from hvdcpp._elastic.state import ObjectState, State
from hvdcpp.tensorflow._call import backing_variable
from hvdcpp.tensorflow._variables import broadcast_variables

__all__ = ["ObjectState", "State", "TensorFlowState", "run"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_VARIABLES_PART = "tensorflow.variables"
_FORMAT = 1


class TensorFlowState(ObjectState):
    """A training state of TensorFlow variables, and of any other values that you pass by keyword.

    In a v1 graph, `variables` defaults to the global variables, and `session` to the default session.
    """

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        is_eager = tf.executing_eagerly()
        if variables is None and is_eager:
            raise ValueError(
                "TensorFlowState: eager execution has no global variables. Pass a list of variables."
            )
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session or tf.compat.v1.get_default_session()
        if self.session is None and not is_eager:
            raise ValueError(
                "TensorFlowState: a v1 graph needs a session. Pass session=, or enter one first."
            )
        # A monitored session allows no new ops later.
        self._broadcast_op = None if is_eager else broadcast_variables(self.variables, 0)
        self._packed_variables = Saved()
        super().__init__(**kwargs)
        self._save_variables()

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        for variable, value in zip(self._tf_variables(), self._packed_variables.load()["values"]):
            if self._broadcast_op is None:
                variable.assign(value)
            else:
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: value})
        super().restore()

    def sync(self) -> None:
        if peers.size() > 1 and self._broadcast_op is None:
            broadcast_variables(self.variables, 0)
        elif peers.size() > 1:
            self.session.run(self._broadcast_op)
        super().sync()

    def _tf_variables(self) -> list[Any]:
        return list(map(backing_variable, self.variables))

    def _save_variables(self) -> None:
        variables = self._tf_variables()
        values = [v.numpy() for v in variables] if self._broadcast_op is None else self.session.run(variables)
        self._packed_variables.store({"format": _FORMAT, "values": values})

    def _commit_parts(self) -> Parts:
        return {**super()._commit_parts(), **_state.named_blocks({_VARIABLES_PART: self._packed_variables})}

    def _adopt_parts(self, parts: Parts) -> None:
        super()._adopt_parts(parts)
        if _VARIABLES_PART not in parts:
            raise ValueError("it holds no variables of a TensorFlowState")
        stored = self._unpack_values(parts[_VARIABLES_PART].view)
        if stored["format"] > _FORMAT:
            raise ValueError(f"a later release of hvdcpp wrote it, in format {stored['format']}")
        if len(stored["values"]) != len(self.variables):
            raise ValueError(
                f"it holds {len(stored['values'])} variables, and the state {len(self.variables)}"
            )
        for variable, value in zip(self._tf_variables(), stored["values"]):
            if not variable.shape.is_compatible_with(value.shape):
                raise ValueError(
                    f"{variable.name} has the shape {variable.shape}, and {value.shape} in the commit"
                )
        self._packed_variables.store(stored)


def _with_lost_ranks(func: _Function) -> _Function:
    """`func`, with the error of a lost rank as the neutral core knows it."""

    @functools.wraps(func)
    def translating(state: State, *args: Any, **kwargs: Any) -> Any:
        try:
            return func(state, *args, **kwargs)
        except tf.errors.OpError as error:
            if state._kept_commits is None:
                raise
            for line in error.message.splitlines():
                if _state._LOST_PEER in line:
                    raise _core.HorovodInternalError(line[max(line.find("hvdcpp has"), 0) :]) from error
            raise

    return cast(_Function, translating)


def run(func: _Function) -> _Function:
    """Decorate the training function `func(state, ...)`, so that it resumes from the last commit.

    All ranks call the decorated function together. It restores the last commit, if there is one, gives all
    ranks the same state, and then calls `func`. After a failure or a change of hosts, hvdrun starts the whole
    script again, so only the state survives. See docs/elastic.md.
    """
    return _state.run(_with_lost_ranks(func))


def __getattr__(name: str) -> Any:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # hvdcpp.keras imports this package, and loads Keras.
    from hvdcpp.keras._state import TensorFlowKerasState

    return TensorFlowKerasState
