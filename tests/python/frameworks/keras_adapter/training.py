"""A small model and its data, for the ranks. Importing this imports no framework."""

import importlib
import os

import numpy as np

from hvdcpp import numpy as job

ROWS = 4  # Of each rank in a batch.


def kind():
    return "tf_keras" if os.environ["TF_USE_LEGACY_KERAS"] == "1" else os.environ["KERAS_BACKEND"]


def keras():
    return importlib.import_module("tf_keras" if kind() == "tf_keras" else "keras")


def adapter():
    return importlib.import_module("hvdcpp.keras")


def make_model(seed=0, inputs=3, **layer_options):
    layers = keras().layers
    dense = [layers.Dense(4, activation="tanh", **layer_options), layers.Dense(1, **layer_options)]
    return randomized(keras().Sequential([keras().Input((inputs,)), *dense]), seed)


def randomized(model, seed=0):
    random = np.random.default_rng(seed)
    model.set_weights([random.uniform(0.1, 0.5, weight.shape) for weight in model.get_weights()])
    return model


def make_data(batches):
    random, rows = np.random.default_rng(1), batches * job.size() * ROWS
    return random.normal(size=(rows, 3)).astype("float32"), random.normal(size=(rows, 1)).astype("float32")


def share_of(data):
    """This rank's rows of each batch."""
    return [
        array.reshape(-1, job.size(), ROWS, *array.shape[1:])[:, job.rank()].reshape(-1, *array.shape[1:])
        for array in data
    ]


def fit(model, data, rows=ROWS, **options):
    return model.fit(*data, batch_size=rows, shuffle=False, verbose=0, **options)


def fit_alone(model, optimizer, data, batches_per_step=1, **options):
    """What one process makes of the whole batches."""
    model.compile(optimizer, "mse", **options)
    fit(model, data, ROWS * job.size() * batches_per_step)
    return model


def fit_together(model, optimizer, data, callbacks=(), **options):
    model.compile(optimizer, "mse", **options)
    fit(model, share_of(data), callbacks=list(callbacks))
    return model


def flat(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def are_alike(array):
    return bool((job.allgather(np.asarray(array)[None]) == array).all())


def assert_same_training(model, reference, tolerance=2e-6):
    assert np.isfinite(flat(model)).all()
    np.testing.assert_allclose(flat(model), flat(reference), rtol=0, atol=tolerance)
    assert are_alike(flat(model))


def mismatch_error():
    if kind() == "torch":
        return job.HorovodInternalError
    if kind() == "jax":
        return importlib.import_module("jax").errors.JaxRuntimeError
    return importlib.import_module("tensorflow").errors.FailedPreconditionError
