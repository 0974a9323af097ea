"""`fit` with a wrapped optimizer gives the weights of one process on the whole batch."""

import numpy as np
import pytest

from frameworks.keras_adapter.kinds import KERAS_3, also_on_oldest, only
from frameworks.keras_adapter.training import (
    ROWS,
    adapter,
    are_alike,
    assert_same_training,
    fit,
    fit_alone,
    fit_together,
    flat,
    keras,
    kind,
    make_data,
    make_model,
    randomized,
    share_of,
)
from support.job import on_ranks


def compare(make_optimizer, data, wrapping=None, tolerance=2e-6, **compiling):
    wrapping = wrapping or {}
    optimizer = adapter().DistributedOptimizer(make_optimizer(), **wrapping)
    model = fit_together(make_model(), optimizer, data, **compiling)
    passes = wrapping.get("backward_passes_per_step", 1)
    assert_same_training(model, fit_alone(make_model(), make_optimizer(), data, passes), tolerance)
    assert not np.allclose(flat(model), flat(make_model()), atol=1e-3)
    return model


def with_overflow(batches, batch):
    """Only the last rank sees it."""
    x, y = make_data(batches)
    y[(batch + 1) * len(y) // batches - 1] = np.inf
    return x, y


@pytest.mark.every_backend
@on_ranks
def test_clipping_decay_and_ema_see_the_averaged_gradient():
    options = {"global_clipnorm": 0.5, "weight_decay": 0.1, "use_ema": True, "ema_momentum": 0.5}
    compare(lambda: keras().optimizers.SGD(0.1, 0.9, **options), make_data(4), steps_per_execution=2)


@only(*KERAS_3)
@on_ranks
def test_accumulation_of_keras():
    compare(lambda: keras().optimizers.Adam(0.1, gradient_accumulation_steps=2, clipnorm=0.1), make_data(4))


@also_on_oldest
@on_ranks
def test_backward_passes_make_a_larger_batch_even_for_adam():
    wrapping = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = compare(lambda: keras().optimizers.Adam(0.1, clipvalue=0.2), make_data(6), wrapping)
    assert int(model.optimizer.iterations.numpy()) == 6


@on_ranks
def test_backward_passes_sum_by_default_and_a_schedule_counts_each():
    hvd, optimizers, data = adapter(), keras().optimizers, make_data(4)
    schedule = optimizers.schedules.ExponentialDecay
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(schedule(0.1, 1, 0.5)), backward_passes_per_step=2)
    model = fit_together(make_model(), optimizer, data)
    # The updates come in passes 1 and 3, and their gradients are twice the mean.
    assert_same_training(model, fit_alone(make_model(), optimizers.SGD(schedule(0.1, 1, 0.25)), data, 2))


@only("tensorflow", "torch")
@on_ranks
def test_eagerly_with_a_predivide_factor_and_compression():
    wrapping = {"gradient_predivide_factor": 4.0, "compression": adapter().Compression.fp16}
    compare(lambda: keras().optimizers.SGD(0.1), make_data(2), wrapping, tolerance=5e-4, run_eagerly=True)


@only("tensorflow")
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_under_xla(passes):
    wrapping = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    compare(lambda: keras().optimizers.SGD(0.1), make_data(4), wrapping, jit_compile=True)


@only("tf_keras")
@also_on_oldest
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_legacy_optimizer_with_an_overflow_on_one_rank(passes):
    def make_optimizer():
        return keras().mixed_precision.LossScaleOptimizer(keras().optimizers.legacy.Adam(0.1, clipnorm=0.1))

    wrapping = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    compare(make_optimizer, with_overflow(6, 2), wrapping)


@on_ranks
def test_wrapped_loss_scale_optimizer_skips_the_passes_with_an_overflow_on_one_rank():
    wrapping = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    scaler = keras().mixed_precision.LossScaleOptimizer
    compare(lambda: scaler(keras().optimizers.SGD(0.1, 0.9)), with_overflow(6, 2), wrapping)


@also_on_oldest
@on_ranks
def test_overflow_on_one_rank_when_compile_adds_the_loss_scale():
    precision, data = keras().mixed_precision, with_overflow(3, 1)
    data[1][:] /= 8
    optimizer = adapter().DistributedOptimizer(keras().optimizers.SGD(0.1))
    precision.set_global_policy("mixed_float16")
    try:
        model = fit_together(make_model(), optimizer, data)
    finally:
        precision.set_global_policy("float32")
    scale = model.optimizer.loss_scale if kind() == "tf_keras" else model.optimizer.dynamic_scale
    assert float(scale.numpy()) == 2**14
    finite = [np.delete(array, slice(len(array) // 3, 2 * len(array) // 3), axis=0) for array in data]
    assert_same_training(model, fit_alone(make_model(), keras().optimizers.SGD(0.1), finite), 1e-3)


@on_ranks
def test_embedding_with_frozen_and_unused_weights():
    def build():
        layers = keras().layers
        parts = [layers.Embedding(9, 2), layers.Flatten(), layers.Dense(2, trainable=False), layers.Dense(1)]
        model = keras().Sequential([keras().Input((3,), dtype="int32"), *parts])
        parts[0].built = False
        if kind() != "tf_keras":
            parts[0]._tracker.unlock()
        parts[0].unused = parts[0].add_weight(name="unused", shape=(2,))
        parts[0].built = True
        return randomized(model)

    x, y = make_data(3)
    data = (np.abs(x) * 5).astype("int32") % 9, y
    model = fit_together(build(), adapter().DistributedOptimizer(keras().optimizers.SGD(0.1)), data)
    assert_same_training(model, fit_alone(build(), keras().optimizers.SGD(0.1), data))


@only("tensorflow", "torch")
@on_ranks
def test_local_layers_keep_their_own_gradients():
    hvd, data, model = adapter(), make_data(1), make_model()
    optimizer = hvd.PartialDistributedOptimizer(keras().optimizers.SGD(0.1), local_layers=model.layers[0])
    fit_together(model, optimizer, data)
    own = make_model()
    own.compile(keras().optimizers.SGD(0.1), "mse")
    fit(own, share_of(data))
    change, own_change = (flat(m.layers[0]) - flat(make_model().layers[0]) for m in (model, own))
    np.testing.assert_allclose(change, own_change / hvd.size(), atol=1e-6)
    assert not are_alike(change)
    mean = np.asarray(hvd.allreduce(flat(own.layers[1])))
    np.testing.assert_allclose(flat(model.layers[1]), mean, atol=1e-6)


@only("torch", "tf_keras")
@on_ranks
def test_ranks_outside_the_process_set_train_alone():
    hvd, data = adapter(), make_data(1)
    optimizer = hvd.DistributedOptimizer(keras().optimizers.SGD(0.1), process_set=hvd.add_process_set([1]))
    model, own = fit_together(make_model(), optimizer, data), make_model()
    own.compile(keras().optimizers.SGD(0.1), "mse")
    fit(own, share_of(data), ROWS)
    np.testing.assert_allclose(flat(model), flat(own), atol=1e-6)
    assert not are_alike(flat(model))
