"""`backward_passes_per_step`: sums gradients on this rank, and updates the weights on every k-th pass.

The optimizer's `iterations` counts the passes, as in Horovod, and so does a learning rate schedule. But
while it updates, the optimizer is shown the number of updates, so that Adam corrects its bias as it would
with k times the batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hvdcpp.keras import _variables
from hvdcpp.keras._framework import backend_of, has_base
from hvdcpp.keras._options import Options

State = tuple[list[Any], list[Any]]  # The values of the weights and of the optimizer's variables.


class Accumulator:
    def __init__(self, optimizer: Any, options: Options) -> None:
        self._optimizer = optimizer
        self._backend = backend_of(optimizer)
        self._passes = int(options.backward_passes_per_step)
        self._divisor = self._passes if options.average_aggregated_gradients else 1
        self._sums: dict[object, Any] = {}
        self._have_gradient: set[object] = set()

    @property
    def sums(self) -> list[Any]:
        return list(self._sums.values())

    @property
    def counter(self) -> Any:
        """The number of passes since the last update."""
        return self._backend.as_tensor(_variables.step_counter(self._optimizer)) % self._passes

    def sums_for(self, variables: Sequence[Any]) -> list[Any]:
        """Creates those that are missing."""
        keys = list(map(_variables.key_of, variables))
        for key, variable in zip(keys, variables):
            if key not in self._sums:
                self._sums[key] = self._backend.zero_variable(variable)
        return [self._sums[key] for key in keys]

    def apply(self, gradients: list[Any], variables: list[Any], update: Callable[[list[Any]], Any]) -> None:
        """Adds `gradients` to the sums, and on the last pass gives those to `update`."""
        backend, steps = self._backend, _variables.step_counter(self._optimizer)
        sums = self.sums_for(variables)
        for total, gradient in zip(sums, gradients):
            if gradient is not None:
                total.assign_add(backend.as_tensor(gradient))
                self._have_gradient.add(id(total))

        def finish() -> None:
            totals = [total / self._divisor if id(total) in self._have_gradient else None for total in sums]
            for total in sums:
                total.assign(backend.zeros_like(backend.as_tensor(total)))
            if backend.is_eager():
                self._have_gradient.clear()
            with self._scheduled_rate(backend.as_tensor(steps)):
                steps.assign(backend.as_tensor(steps) // self._passes)
                try:
                    update(totals)
                finally:
                    steps.assign(backend.as_tensor(steps) * self._passes)

        def count() -> None:
            steps.assign_add(1)

        backend.cond(self.counter + 1 >= self._passes, finish, count)

    def stateless_apply(
        self, outer: Any, state: State, gradients: list[Any], update: Callable[[list[Any], list[Any]], State]
    ) -> State:
        """The same on values. `update` takes the values of `outer.variables` and the gradients."""
        from keras import ops

        weights, values = ([self._backend.as_tensor(value) for value in part] for part in state)
        places = {id(variable): place for place, variable in enumerate(outer.variables)}
        steps_place = places[id(_variables.step_counter(self._optimizer))]
        sum_places = [places[id(total)] for total in self.sums_for(self._optimizer._trainable_variables)]
        steps = values[steps_place]
        totals = {
            place: values[place] + gradient
            for place, gradient in zip(sum_places, gradients)
            if gradient is not None
        }

        def changed(old: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
            return [changes.get(place, value) for place, value in enumerate(old)]

        def finish() -> State:
            zeros = {place: ops.zeros_like(values[place]) for place in sum_places}
            summed = [totals[place] / self._divisor if place in totals else None for place in sum_places]
            with self._scheduled_rate(steps):
                new_weights, new = update(
                    changed(values, {**zeros, steps_place: steps // self._passes}), summed
                )
            return list(new_weights), changed(new, {steps_place: new[steps_place] * self._passes})

        def count() -> State:
            return weights, changed(values, {**totals, steps_place: steps + 1})

        result: State = ops.cond((steps + 1) % self._passes == 0, finish, count)
        return result

    @contextlib.contextmanager
    def _scheduled_rate(self, passes: Any) -> Iterator[None]:
        """Puts the rate at `passes` in the place of a schedule."""
        attributes = vars(self._optimizer)
        is_legacy = _variables.is_legacy(self._optimizer)
        holder, name = (
            (attributes["_hyper"], "learning_rate") if is_legacy else (attributes, "_learning_rate")
        )
        schedule = holder.get(name)
        if not has_base(schedule, "LearningRateSchedule"):
            yield
            return
        rate = schedule(passes)
        if (shown := attributes.get("_current_learning_rate")) is not None:  # As `learning_rate` in tf_keras.
            shown.assign(rate)
            rate = shown
        holder[name] = rate
        try:
            yield
        finally:
            holder[name] = schedule
