"""The ways in which TensorFlow can run a function."""

import pytest
import tensorflow as tf

_OLD_MODES = [pytest.param(mode, marks=pytest.mark.oldest) for mode in ("eager", "function", "session")]

without_xla = pytest.mark.parametrize("mode", _OLD_MODES)
in_every_mode = pytest.mark.parametrize("mode", [*_OLD_MODES, "compiled"])
in_tf2_modes = pytest.mark.parametrize("mode", [*_OLD_MODES[:2], "compiled"])


def traced(mode, function):
    if mode == "eager":
        return function
    return tf.function(function, autograph=False, jit_compile=mode == "compiled")


def evaluate(mode, function):
    """The tensors that `function()` returns, as lists in the same structure."""
    if mode != "session":
        return as_lists(traced(mode, function)())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fetches = function()
        session.run(tf.compat.v1.global_variables_initializer())
        return as_lists(session.run(fetches))


def as_lists(values):
    return tf.nest.map_structure(lambda v: (v.numpy() if tf.is_tensor(v) else v).tolist(), values)
