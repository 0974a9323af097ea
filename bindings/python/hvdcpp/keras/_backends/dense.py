"""What the JAX and torch backends share. Their gradients are dense, and their variables are Keras 3's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras

from hvdcpp._core import id_of, on_shutdown
from hvdcpp.keras._options import Options

__all__ = [
    "PASSES_STATE",
    "DenseReducer",
    "cond",
    "evaluate",
    "is_eager",
    "was_reduced",
    "zero_variable",
    "zeros_like",
]

PASSES_STATE = True

zeros_like = keras.ops.zeros_like

_reducers: Counter[tuple[str, int]] = Counter()
on_shutdown(_reducers.clear)


class DenseReducer:
    """Reduces the gradients of all variables but the local ones in one group."""

    def __init__(self, options: Options) -> None:
        # It is made in the optimizer's first step, since a script may wrap or load one on a single rank.
        key = options.name, id_of(options.process_set)
        self.name = f"{options.name}_{_reducers[key]}"
        _reducers[key] += 1
        self.process_set = options.process_set
        self.arguments: dict[str, Any] = {
            "name": self.name,
            "op": options.op,
            "compression": options.compression,
            "prescale_factor": 1 / options.gradient_predivide_factor,
            "postscale_factor": options.gradient_predivide_factor,
            "process_set": options.process_set,
        }
        self._scales_local = options.scale_local_gradients
        self._local: set[int] = set()

    def register_local(self, variable: Any) -> None:
        self._local.add(id(variable))

    def reduce(
        self, gradients: list[Any], variables: list[Any], weights: list[Any], compares: bool
    ) -> list[Any]:
        """`weights` are the variables, or the values that stand for them in `stateless_apply`."""
        id_of(self.process_set)
        if not self.process_set.included():
            return gradients
        results = list(gradients)
        shared = []
        for index, (gradient, variable) in enumerate(zip(gradients, variables)):
            if id(variable) not in self._local:
                shared.append(index)
            elif gradient is not None and self._scales_local:
                results[index] = gradient / len(self.process_set.ranks)
        if shared:
            values = [value_of(weights[index]) for index in shared]
            reduced = self.allreduce([gradients[index] for index in shared], values)
            if compares:
                self.compare(values, [variables[index].path for index in shared])
            for index, gradient in zip(shared, reduced):
                results[index] = gradient
        return results

    def allreduce(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        raise NotImplementedError

    def compare(self, weights: list[Any], labels: list[str]) -> None:
        """The replica check."""
        raise NotImplementedError


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, keras.Variable) else value


def was_reduced(gradients: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
    return [False] * len(gradients)


def zero_variable(like: Any) -> Any:
    zeros = keras.initializers.Zeros()
    return keras.Variable(zeros, shape=like.shape, dtype=like.dtype, trainable=False, name="gradient_sum")


def cond(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    if condition:
        if_true()
    else:
        if_false()


def is_eager() -> bool:
    return True


def evaluate(result: Any) -> Any:
    return result
