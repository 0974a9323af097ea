"""Gives all ranks the root's variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp.tensorflow._call import backing_variable
from hvdcpp.tensorflow._collectives import broadcast_call, on_device
from hvdcpp.tensorflow._dispatch import launch


def _as_variables(variables: Iterable[Any]) -> list[Any]:
    if callable(variables) and not isinstance(variables, Iterable):
        raise ValueError("variables is a function. Pass what it returns, as in optimizer.variables().")
    if isinstance(backing_variable(variables), tf.Variable):
        raise ValueError("variables must be a list of variables, not one variable. Pass [variable].")
    found = list(map(backing_variable, variables))
    for variable in found:
        if not isinstance(variable, tf.Variable):
            raise ValueError(
                f"only variables can be overwritten, and not this {type(variable).__name__}. Use "
                "broadcast(), which returns a new tensor."
            )
    return found


def _assign_from_root(variables: list[Any], root_rank: int, name: str, process_set: ProcessSet) -> list[Any]:
    """The assignments, each of which reads as the variable's new value."""
    values = launch(broadcast_call(root_rank, name, process_set), variables)
    return [variable.assign(value) for variable, value in zip(variables, values)]


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite the variables with the root's, and return their values."""
    variables = _as_variables(variables)
    if len({hasattr(variable, "handle") for variable in variables}) > 1:
        raise ValueError("broadcast_ takes resource variables or reference variables. Make a call for each.")
    assigned = _assign_from_root(variables, root_rank, name or "broadcast_", process_set)
    return list(map(tf.convert_to_tensor, assigned))


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite `variables` with the values of `root_rank`. In a graph it returns the op that does so.

    `inplace` is accepted because Horovod has it. It changes nothing, since a variable always takes over the
    memory that its value has arrived in.
    """
    assigned = _assign_from_root(_as_variables(variables), root_rank, "broadcast_variables", process_set)
    return None if tf.executing_eagerly() else tf.group(*assigned)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that gives all ranks the root's global variables, in a v1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "broadcast_global_variables() needs a v1 graph, since eager execution has no global variables. "
            "Pass the model's variables to broadcast_variables()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Gives all ranks the root's global variables once a v1 session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with on_device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
