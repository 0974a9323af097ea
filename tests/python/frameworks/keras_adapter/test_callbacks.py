import numpy as np
import pytest

from frameworks.keras_adapter.kinds import ON_TENSORFLOW, also_on_oldest, only
from frameworks.keras_adapter.training import (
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
    mismatch_error,
    randomized,
    share_of,
)
from support.job import on_ranks


@on_ranks
def test_broadcast_starts_all_from_the_root_and_spares_partial_sums():
    hvd, data = adapter(), make_data(4)
    wrapping = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(keras().optimizers.SGD(0.1, 0.9), **wrapping)
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(1)
    model = fit_together(make_model(hvd.rank()), optimizer, data, [callback])
    assert_same_training(model, fit_alone(make_model(1), keras().optimizers.SGD(0.1, 0.9), data, 2))


@on_ranks
def test_broadcast_after_the_first_batch_has_what_was_built_in_it():
    hvd, layers = adapter(), keras().layers
    local = layers.Dense(3)
    local.build((None, 3))
    model = keras().Sequential([local, layers.BatchNormalization(), layers.Dense(1)])
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local.weights)
    fit_together(model, keras().optimizers.Adam(), make_data(1), [callback])
    assert [are_alike(flat(layer)) for layer in model.layers] == [False, True, True]
    # Adam has two variables for each of the two local weights.
    assert [are_alike(variable.numpy()) for variable in model.optimizer.variables].count(False) == 4


@only("torch", "tf_keras")
@on_ranks
def test_broadcast_reaches_further_optimizers_once_all_ranks_have_built_them():
    hvd, model = adapter(), make_model()
    model.compile("sgd", "mse")
    optimizers = keras().optimizers.legacy if kind() == "tf_keras" else keras().optimizers
    model.critic_optimizer = optimizer = optimizers.Adam()
    own, shared = model.layers[0].bias, model.layers[1].bias
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[own])
    callback.set_model(model)

    def step():
        optimizer.apply_gradients([(weight * 1, weight) for weight in (own, shared)])

    if hvd.rank() == 0:
        step()
    callback.on_train_begin()
    step()
    callback.on_batch_end(0)
    state = optimizer.variables() if kind() == "tf_keras" else optimizer.variables
    assert [tuple(variable.shape) for variable in state if not are_alike(variable.numpy())] == [(4,), (4,)]


@only(*ON_TENSORFLOW)
@on_ranks
def test_replica_check_waits_for_the_broadcast_of_a_model_that_fit_builds():
    hvd, data, model = adapter(), make_data(4), keras().Sequential([keras().layers.Dense(1)])
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    optimizer = hvd.DistributedOptimizer(keras().optimizers.SGD())
    fit_together(model, optimizer, data, [callback], steps_per_execution=2)
    assert are_alike(flat(model))
    with pytest.raises(mismatch_error(), match="weights differ"):
        fit(randomized(model, hvd.rank()), share_of(data), epochs=2)


@only("tf_keras")
@on_ranks
def test_lookup_table_among_the_weights_is_left_alone():
    hvd, layers = adapter(), keras().layers
    lookup = layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt([3, 5])
    model = keras().Sequential([keras().Input((1,), dtype="int64"), lookup, layers.Dense(1)])
    randomized(model.layers[1], hvd.rank())
    model.compile("sgd", "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    callback.set_model(model)
    callback.on_train_begin()
    hvd.elastic.KerasState(model).restore()
    assert are_alike(flat(model.layers[1]))


@only("torch", "tf_keras")
@on_ranks
def test_metrics_are_averaged_for_later_callbacks_and_the_history():
    hvd, model, seen = adapter(), make_model(), {}

    def add_metrics(epoch, logs):
        seen["own loss"] = logs["loss"]
        logs.update(rank=hvd.rank(), **({"only_here": 3.0} if hvd.rank() else {}))

    model.compile("sgd", "mse")
    adding = keras().callbacks.LambdaCallback(on_epoch_end=add_metrics)
    average = hvd.callbacks.MetricAverageCallback()
    history = fit(model, share_of(make_data(1)), callbacks=[adding, average]).history
    assert not are_alike(seen["own loss"])
    assert history["loss"] == pytest.approx([np.mean(hvd.allgather_object(float(seen["own loss"])))])
    assert (history["rank"], history["only_here"]) == ([0.5], [3.0])
    logs = {"text": f"rank {hvd.rank()}", "per_class": np.array([1, 2]) * hvd.rank()}
    average.on_epoch_end(0, logs)
    assert (logs["text"], logs["per_class"].tolist()) == (f"rank {hvd.rank()}", [0.5, 1])


def check_rates(optimizer):
    """The model is one bias, whose gradient is 1 in every batch."""
    hvd = adapter()
    model = keras().Sequential([keras().Input((1,)), keras().layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(optimizer), lambda _, predicted: predicted)
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.4, 0.5, start_epoch=2, end_epoch=4),
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: epoch, start_epoch=4, staircase=False),
    ]
    model.set_weights([np.zeros((1, 1)), np.zeros(1)])
    history = fit(model, [np.zeros((8, 1), "float32")] * 2, epochs=5, callbacks=callbacks).history
    rates = [0.5, 0.6, 0.7, 0.8, 0.4, 0.4, 0.2, 0.2, 0.4, 0.45]
    assert history["lr"] == pytest.approx(rates[1::2])
    # With the correction, each batch's rate applies to the whole velocity.
    velocities = [sum(0.5**age for age in range(step + 1)) for step in range(len(rates))]
    assert model.get_weights()[1] == pytest.approx(-np.dot(rates, velocities), rel=1e-5)


@also_on_oldest
@on_ranks
def test_warmup_and_schedules_with_momentum_correction():
    check_rates(keras().optimizers.SGD(0.3, momentum=0.5))
    if kind() == "tf_keras":
        check_rates(keras().optimizers.legacy.SGD(0.3, momentum=0.5))


@on_ranks
def test_rate_that_is_a_schedule_is_refused():
    optimizer = keras().optimizers.SGD(keras().optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    with pytest.raises(ValueError, match="Give the optimizer a number"):
        fit_together(
            make_model(), optimizer, make_data(1), [adapter().callbacks.LearningRateWarmupCallback(0.1)]
        )


@only("torch", "tf_keras")
def test_best_model_checkpoint_needs_a_path(job, tmp_path):
    def save():
        callback = adapter().callbacks.BestModelCheckpoint(monitor="loss", save_weights_only=True)
        with pytest.raises(ValueError, match="Set its filepath"):
            fit_together(make_model(), "sgd", make_data(1), [callback])
        callback.filepath = str(tmp_path / f"{adapter().rank()}.weights.h5")
        model, loaded = fit_together(make_model(), "sgd", make_data(1), [callback]), make_model(1)
        loaded.load_weights(callback.filepath)
        assert flat(loaded).tolist() == flat(model).tolist()

    job.run(save)


@only("tensorflow")
@on_ranks
def test_tf_keras_imported_by_name_works_beside_keras_3():
    import tf_keras

    hvd = adapter()
    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    callbacks = (
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.1),
    )
    fit_together(model, hvd.DistributedOptimizer(tf_keras.optimizers.Adam()), make_data(3), callbacks)
    assert are_alike(flat(model))
