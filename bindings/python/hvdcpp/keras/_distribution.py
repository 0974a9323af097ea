"""What `DistributedOptimizer` adds to one optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hvdcpp.keras import _variables
from hvdcpp.keras._accumulation import Accumulator, State
from hvdcpp.keras._framework import backend_of
from hvdcpp.keras._options import Options


class Distribution:
    """Reduces and accumulates an optimizer's gradients. It belongs to the one inside a LossScaleOptimizer."""

    def __init__(self, optimizer: Any, options: Options) -> None:
        self.options = options
        self.backend = backend_of(optimizer)
        self.accumulator = Accumulator(optimizer, options) if options.backward_passes_per_step > 1 else None
        self.local_variables: list[Any] = []
        self.compares = True  # Whether a step that is traced or run now has the replica check.
        self._reducer: Any = None

    @property
    def sums(self) -> list[Any]:
        """The variables that accumulate this rank's gradients."""
        return self.accumulator.sums if self.accumulator else []

    def register_local(self, variable: Any) -> None:
        if not hasattr(variable, "assign"):
            raise ValueError(f"register_local_var takes a variable, not {type(variable).__name__}.")
        self.local_variables.append(variable)
        if self._reducer is not None:
            self._reducer.register_local(variable)

    def apply(
        self, outer: Any, gradients: list[Any], variables: list[Any], update: Callable[[list[Any]], Any]
    ) -> Any:
        """One step of `outer`, which is the optimizer or the LossScaleOptimizer around it."""
        are_reduced = self.backend.was_reduced(gradients, variables)

        def reduce_and_update(local: list[Any]) -> Any:
            return update(self._reduce_rest(local, variables, are_reduced))

        if self.accumulator is None:
            return reduce_and_update(gradients)
        _variables.build(outer, variables)
        self.accumulator.apply(gradients, variables, reduce_and_update)
        return None

    def stateless_apply(
        self, outer: Any, state: State, gradients: list[Any], update: Callable[[list[Any], list[Any]], State]
    ) -> State:
        weights, values = state
        variables = _variables.unscaled(outer)._trainable_variables

        def reduce_and_update(values: list[Any], local: list[Any]) -> State:
            return update(values, self._started_reducer().reduce(local, variables, weights, self.compares))

        if self.accumulator is None:
            return reduce_and_update(values, gradients)
        return self.accumulator.stateless_apply(outer, state, gradients, reduce_and_update)

    def reduce_early(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        """For tf_keras's `compute_gradients`, whose results Horovod's scripts take to be reduced."""
        if self.accumulator is not None:
            return gradients
        reduced = self._reduce_rest(gradients, variables, self.backend.was_reduced(gradients, variables))
        self.backend.mark_reduced(reduced, variables)
        return reduced

    def _reduce_rest(self, gradients: list[Any], variables: list[Any], are_reduced: list[bool]) -> list[Any]:
        results = list(gradients)
        if rest := [index for index, is_reduced in enumerate(are_reduced) if not is_reduced]:
            chosen = [variables[index] for index in rest]
            local = [gradients[index] for index in rest]
            reduced = self._started_reducer().reduce(local, chosen, chosen, self.compares)
            for index, gradient in zip(rest, reduced):
                results[index] = gradient
        return results

    def _started_reducer(self) -> Any:
        if self._reducer is None:
            self._reducer = self.backend.Reducer(self.options)
            for variable in self.local_variables:
                self._reducer.register_local(variable)
        return self._reducer


def distribution_of(optimizer: Any) -> Distribution | None:
    return getattr(type(_variables.unscaled(optimizer)), "_distribution", None)


def shared_variables(optimizer: Any, local_weights: Sequence[Any]) -> list[Any]:
    """The optimizer's variables that all ranks have alike. It may be None."""
    if optimizer is None:
        return []
    distribution = distribution_of(optimizer)
    own = [*_variables.slots_of(optimizer, local_weights), *(distribution.sums if distribution else [])]
    return _variables.without(_variables.optimizer_variables(optimizer), own)
