"""Keras 3 on TensorFlow, and tf_keras."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import hvdcpp.tensorflow as adapter
from hvdcpp.keras._options import Options
from hvdcpp.tensorflow._gradients import GradientReducer, mark_reduced, was_reduced
from hvdcpp.tensorflow.elastic import run

# After the adapter, which says what to install.
import tensorflow as tf  # isort: skip

__all__ = ["adapter", "mark_reduced", "run", "was_reduced"]

PASSES_STATE = False

is_eager = tf.executing_eagerly
zeros_like = tf.zeros_like


class Reducer:
    def __init__(self, options: Options) -> None:
        self._reducer = GradientReducer(
            options.name,
            compression=options.compression,
            sparse_as_dense=options.sparse_as_dense,
            op=options.op,
            gradient_predivide_factor=options.gradient_predivide_factor,
            num_groups=options.num_groups,
            groups=options.groups,
            process_set=options.process_set,
            scale_local_gradients=options.scale_local_gradients,
        )
        self.register_local = self._reducer.register_local

    def reduce(
        self, gradients: list[Any], variables: list[Any], weights: list[Any], compares: bool
    ) -> list[Any]:
        return self._reducer.reduce(gradients, variables, compares)


def as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value)


def zero_variable(like: Any) -> Any:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError("backward_passes_per_step does not work in a v1 graph. Leave eager execution on.")
    with tf.init_scope():
        return tf.Variable(tf.zeros(like.shape, like.dtype), trainable=False)


def cond(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    tf.cond(condition, if_true, if_false)


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    evaluate(adapter.broadcast_variables(variables, root_rank))


def evaluate(result: Any) -> Any:
    """In a v1 graph, it runs `result` in tf_keras's session."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def untransformed(function: Any) -> Any:
    # `do_not_convert` would also turn AutoGraph off for the optimizer's own `update_step`.
    function.autograph_info__ = None
    return function
