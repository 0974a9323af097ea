"""Training loops of the script's own."""

import copy

import numpy as np
import pytest

from frameworks.keras_adapter.kinds import ON_TENSORFLOW, also_on_oldest, only
from frameworks.keras_adapter.training import (
    adapter,
    assert_same_training,
    fit,
    fit_alone,
    keras,
    kind,
    make_data,
    make_model,
    share_of,
)
from support.job import on_ranks


def variable():
    if kind() == "tf_keras":
        import tensorflow as tf

        return tf.Variable([0.0, 0.0])
    return keras().Variable(np.zeros(2, "float32"))


def gradient(value):
    convert = keras().backend.constant if kind() == "tf_keras" else keras().ops.convert_to_tensor
    return convert(np.full(2, value, "float32"))


def own_gradient():
    """On two ranks, its sum is 3."""
    return gradient(adapter().rank() + 1)


def summing_sgd(**options):
    hvd = adapter()
    return hvd.DistributedOptimizer(keras().optimizers.SGD(1.0), op=hvd.Sum, **options)


@only("tensorflow", "torch", "tf_keras")  # On JAX, Keras's loss scaling works only in `stateless_apply`.
@on_ranks
def test_wrapping_twice_and_scaling_afterwards_reduce_once():
    hvd, weight = adapter(), variable()
    inner = hvd.DistributedOptimizer(summing_sgd(backward_passes_per_step=3), op=hvd.Sum)
    optimizer = keras().mixed_precision.LossScaleOptimizer(inner, initial_scale=1.0)
    for step in (gradient(np.inf if hvd.rank() else 1), own_gradient()):
        optimizer.apply_gradients(zip([step], [weight]))
    # The overflow has halved the scale, by which only Keras 3 divides here.
    assert weight.numpy().tolist() == [-3 if kind() == "tf_keras" else -6] * 2


@on_ranks
def test_backward_passes_communicate_only_in_the_last():
    hvd, weight = adapter(), variable()
    optimizer = summing_sgd(backward_passes_per_step=2)
    for turn in range(hvd.size()):
        if turn == hvd.rank():
            optimizer.apply_gradients([(own_gradient(), weight)])
        hvd.barrier()
    assert (weight.numpy().tolist(), int(optimizer._agg_helper.counter)) == ([0, 0], 1)
    optimizer.apply_gradients([(own_gradient(), weight)])
    assert weight.numpy().tolist() == [-6, -6]


@only("jax", "torch")
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_stateless_apply(passes):
    weight, optimizer = variable(), summing_sgd(backward_passes_per_step=passes)
    optimizer.build([weight])
    weights, state = [weight.value], [v.value for v in optimizer.variables]
    for _ in range(4):
        weights, state = optimizer.stateless_apply(state, [own_gradient()], weights)
    assert weights[0].tolist() == [-12, -12]


@only("torch")
@on_ranks
def test_gradient_that_only_one_rank_has():
    weights = [variable() for _ in range(3)]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        summing_sgd().apply([own_gradient(), own_gradient() if adapter().rank() else None, None], weights)
    assert [weight.numpy()[0] for weight in weights] == [-3, -2, 0]


@only("torch")
@on_ranks
def test_multi_optimizer_is_wrapped_as_a_whole():
    hvd, optimizers, weight = adapter(), keras().optimizers, variable()
    optimizer = hvd.DistributedOptimizer(optimizers.MultiOptimizer(optimizers.OptimizerMap(summing_sgd())))
    optimizer.apply([own_gradient()], [weight])
    assert weight.numpy().tolist() == [-1.5, -1.5]
    scaled = optimizers.LossScaleOptimizer(optimizers.MultiOptimizer(optimizers.OptimizerMap(summing_sgd())))
    with pytest.raises(ValueError, match="wrap the MultiOptimizer"):
        scaled.apply([own_gradient()], [weight])


@only(*ON_TENSORFLOW)
@also_on_oldest
@pytest.mark.parametrize("is_traced", [False, True])
@on_ranks
def test_distributed_tape_with_a_wrapped_optimizer_reduces_once(is_traced):
    import tensorflow as tf

    import hvdcpp.tensorflow as hvd

    weight, optimizer = variable(), hvd.DistributedOptimizer(keras().optimizers.SGD(1.0), op=hvd.Sum)

    def step(has_distributed_tape):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * own_gradient())
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum) if has_distributed_tape else tape
        optimizer.apply_gradients(zip([g * 2 for g in tape.gradient(loss, [weight])], [weight]))

    step = tf.function(step) if is_traced else step
    for count, has_distributed_tape in enumerate([True, False, True], 1):
        step(has_distributed_tape)
        assert weight.numpy().tolist() == [-6 * count] * 2


@only("tf_keras")
@pytest.mark.parametrize("is_legacy", [False, True])
@on_ranks
def test_computed_gradients_are_reduced_already(is_legacy):
    import tensorflow as tf

    import hvdcpp.tensorflow.keras as hvd

    weight, optimizers = variable(), keras().optimizers.legacy if is_legacy else keras().optimizers
    optimizer = hvd.DistributedOptimizer(
        optimizers.SGD(1.0), None, "", "", hvd.Compression.none, False, 1, hvd.Sum
    )
    pairs = optimizer._compute_gradients(lambda: weight * own_gradient(), [weight])
    assert pairs[0][0].numpy().tolist() == [3, 3]
    optimizer.apply_gradients(pairs)

    @tf.function(autograph=False)
    def minimize():
        optimizer.minimize(lambda: weight * own_gradient(), [weight])

    minimize()
    optimizer.apply_gradients([(own_gradient(), weight)])
    assert weight.numpy().tolist() == [-9, -9]


@only("tensorflow")
@on_ranks
def test_train_step_with_two_optimizers():
    import tensorflow as tf

    inner, data = make_model(), make_data(4)
    optimizers = [adapter().DistributedOptimizer(keras().optimizers.SGD(0.1, name="same")) for _ in range(2)]

    class InTwoParts(keras().Model):
        def call(self, x):
            return inner(x)

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
            parts = [layer.trainable_weights for layer in inner.layers]
            for optimizer, gradients, weights in zip(optimizers, tape.gradient(loss, parts), parts):
                optimizer.apply_gradients(zip(gradients, weights))
            return {"loss": loss}

    model = InTwoParts()
    model.compile()
    fit(model, share_of(data))
    assert_same_training(inner, fit_alone(make_model(), keras().optimizers.SGD(0.1), data))


@on_ranks
def test_wrapped_optimizer_is_still_what_it_was():
    # Of tf_keras's optimizers, only the legacy ones can be copied.
    plain = (keras().optimizers.legacy if kind() == "tf_keras" else keras().optimizers).SGD(1.0)
    config = plain.get_config()
    optimizer = adapter().DistributedOptimizer(plain, op=adapter().Sum)
    assert optimizer is plain
    assert (type(optimizer).__name__, optimizer.get_config()) == ("SGD", config)
    assert len(optimizer.variables()) == len(optimizer.variables)
    for twin, step in [(optimizer.from_config(config), 3), (copy.deepcopy(optimizer), adapter().rank() + 1)]:
        twin.apply_gradients([(own_gradient(), weight := variable())])
        assert weight.numpy().tolist() == [-step, -step]


@on_ranks
def test_collectives_on_values():
    hvd = adapter()
    rank = hvd.rank()
    assert float(hvd.allreduce(rank + 1.0)) == 1.5
    assert float(hvd.allreduce(rank + 1.0, "sum", op=hvd.Sum, prescale_factor=2.0)) == 6
    assert np.asarray(hvd.allgather([rank, 5])).tolist() == [0, 5, 1, 5]
    assert int(hvd.broadcast(rank + 7, 1)) == 8
    assert np.asarray(hvd.reducescatter(np.array([2.0, 4.0]) * rank)).tolist() == [rank + 1]
    assert np.asarray(hvd.allreduce(variable())).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)
