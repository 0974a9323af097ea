import numpy as np
import pytest
import tensorflow as tf

import hvdcpp.tensorflow as hvd
from hvdcpp.tensorflow import _gradients
from support.job import on_ranks
from support.tensorflow_modes import as_lists, evaluate, in_tf2_modes, traced

TOKENS = np.array([[0, 1, 1, 4], [2, 1, 3, 0], [4, 4, 0, 2], [3, 1, 2, 2]])


def make_weights():
    """An embedding, which gets sparse gradients; two matrices; and a weight that gets none."""
    generator = np.random.default_rng(0)
    return [
        tf.Variable(generator.normal(size=shape), dtype=tf.float32) for shape in [(5, 3), (3, 3), (3, 1), 2]
    ]


def loss_of(weights, tokens):
    return tf.reduce_mean(tf.square(tf.tanh(tf.gather(weights[0], tokens) @ weights[1]) @ weights[2] - 1))


def own_part(tokens):
    return tokens[..., hvd.rank() :: hvd.size()]


def train(mode, batches, wrap):
    weights = make_weights()

    def step(tokens):
        with tf.GradientTape() as tape:
            loss = loss_of(weights, tokens)
        *gradients, unused = wrap(tape, weights).gradient(loss, weights)
        assert unused is None
        for weight, gradient in zip(weights, gradients):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    run = traced(mode, step)
    for tokens in batches:
        run(tf.constant(tokens))
    return [weight.numpy() for weight in weights]


def assert_close(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
    assert len(actual) == len(expected)


def assert_trains_as_one_process(mode, options=lambda weights: {}, tolerance=1e-5):
    def wrap(tape, weights):
        return hvd.DistributedGradientTape(tape, **options(weights))

    assert_close(train(mode, own_part(TOKENS), wrap), train("eager", TOKENS, lambda tape, _: tape), tolerance)


@pytest.mark.every_backend
@in_tf2_modes
@on_ranks
def test_the_tape_trains_as_one_process_does(mode):
    assert_trains_as_one_process(mode)


@on_ranks
def test_the_options_of_the_tape():
    assert_trains_as_one_process("function", lambda _: {"gradient_predivide_factor": 4.0, "groups": 3})
    assert_trains_as_one_process("function", lambda w: {"sparse_as_dense": True, "groups": [[w[2], w[0]]]})
    assert_trains_as_one_process("eager", lambda _: {"compression": hvd.Compression.fp16}, tolerance=2e-3)


@on_ranks
def test_small_gradients_share_a_node_that_does_not_wait_for_all_of_backward():
    layers = [[tf.Variable(tf.zeros(shape)) for shape in ([1024, 1024], [1024], [1024])] for _ in range(3)]

    def step(x):
        with tf.GradientTape() as tape:
            for matrix, scale, bias in layers:
                x = x @ matrix * scale + bias
        return hvd.DistributedGradientTape(tape).gradient(x, layers)

    function = traced("function", step).get_concrete_function(tf.TensorSpec([1, 1024]))
    nodes = [op for op in function.graph.get_operations() if op.type == "HvdcppAllreduce"]
    assert [len(node.inputs) for node in nodes] == [3, 3, 3]
    assert [[op.type for op in node.control_inputs] for node in nodes] == [["HvdcppCompare"]] * 3


def gradients_of_sum(tape, variables, scale):
    with tape:
        loss = scale * sum(map(tf.reduce_sum, variables))
    return tape.gradient(loss, variables)


@in_tf2_modes
@on_ranks
def test_local_layers_and_process_sets(mode):
    rank = hvd.rank()
    layer = tf.keras.layers.Dense(1, use_bias=False)
    layer.build([None, 1])  # Its weights differ by rank, which the replica check must not mind.
    variables = [layer.kernel, tf.Variable(0.0)]
    first = hvd.add_process_set([0])

    def program():
        tapes = [
            hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=layer),
            hvd.PartialDistributedGradientTape(
                tf.GradientTape(), local_layers=[layer], scale_local_gradients=False
            ),
            hvd.DistributedGradientTape(tf.GradientTape(), process_set=first),
        ]
        return [gradients_of_sum(tape, variables, 2.0 + 2 * rank) for tape in tapes]

    run = traced(mode, program)
    for _ in range(2):
        assert as_lists(run()) == [[[[1 + rank]], 3], [[[2 + 2 * rank]], 3], [[[2 + 2 * rank]], 2 + 2 * rank]]


@on_ranks
def test_local_and_global_gradients_come_apart():
    local, shared = tf.Variable(1.0), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = (local + shared) * 4 * hvd.rank()
    tape = hvd.DistributedGradientTape(tape)
    tape.register_local_source(local)
    [first], [second] = tape.get_local_and_global_gradients(loss, [shared, local])
    assert (first[0] is local, float(first[1])) == (True, 2 * hvd.rank())
    assert (second[0] is shared, float(second[1])) == (True, 2)


@in_tf2_modes
@on_ranks
def test_weights_that_differ_are_reported_from_the_second_step(mode):
    variables = [tf.Variable([1.0]), tf.Variable([float(hvd.rank())], name="bias")]
    step = traced(
        mode, lambda: gradients_of_sum(hvd.DistributedGradientTape(tf.GradientTape()), variables, 1)
    )
    step()
    with pytest.raises(tf.errors.FailedPreconditionError, match="weights differ before step 2, in 'bias'"):
        step()
    hvd.broadcast_variables(variables, 0)
    step()


@in_tf2_modes
@on_ranks
def test_ranks_that_lack_different_gradients_get_a_mismatch(mode):
    variables = [tf.Variable(1.0), tf.Variable(1.0)]

    def step():
        with tf.GradientTape() as tape:
            loss = 2 * variables[hvd.rank()]
        return hvd.DistributedGradientTape(tape).gradient(loss, variables)[hvd.rank()]

    with pytest.raises(tf.errors.FailedPreconditionError, match="whose gradient is None"):
        evaluate(mode, step)


@pytest.mark.parametrize("mode", ["eager", "function"])
@on_ranks
def test_a_reduced_gradient_is_known_after_clipping_and_a_plain_one_is_not(mode):
    variables = [tf.Variable([1.0]), tf.Variable([2.0])]
    answers = []

    def program():
        for tape in hvd.DistributedGradientTape(tf.GradientTape()), tf.GradientTape():
            clipped, _ = tf.clip_by_global_norm(gradients_of_sum(tape, variables, 3), 1.0)
            answers.append(_gradients.was_reduced(clipped, variables))

    traced(mode, program)()
    assert answers == [[True, True], [False, False]]
    assert _gradients.was_reduced(gradients_of_sum(tf.GradientTape(), variables, 3), variables) == [
        False,
        False,
    ]


@on_ranks
def test_a_reduced_gradient_is_known_outside_the_function_that_returns_it():
    variables = [tf.Variable([1.0])]
    step = traced(
        "function", lambda: gradients_of_sum(hvd.DistributedGradientTape(tf.GradientTape()), variables, 3)
    )
    for _ in range(2):
        assert _gradients.was_reduced(step(), variables) == [True]


@pytest.mark.parametrize("mode", ["eager", "function"])
@on_ranks
def test_a_plain_gradient_is_not_taken_for_an_earlier_reduced_one(mode):
    variables = [tf.Variable([1.0])]
    step = traced(
        mode, lambda: gradients_of_sum(hvd.DistributedGradientTape(tf.GradientTape()), variables, 3)
    )
    reduced = step()
    plain = gradients_of_sum(tf.GradientTape(), variables, 3)
    assert [_gradients.was_reduced(one, variables) for one in (plain, reduced)] == [[False], [True]]
    assert _gradients.was_reduced([2 * step()[0]], variables) == [True]


@on_ranks
def test_an_eager_reduction_is_known_to_each_trace_of_the_update():
    variables, answers = [tf.Variable([1.0])], []
    gradients = gradients_of_sum(hvd.DistributedGradientTape(tf.GradientTape()), variables, 3)
    for _ in range(2):
        traced("function", lambda given: answers.extend(_gradients.was_reduced(given, variables)))(gradients)
    assert answers == [True, True]


def train_in_session(batches, wrap):
    """The weights and the global step."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weights, step = make_weights(), tf.compat.v1.train.create_global_step()
        tokens = tf.compat.v1.placeholder(tf.int64, [None])
        update = wrap(tf.compat.v1.train.AdagradOptimizer(0.1)).minimize(loss_of(weights, tokens), step)
        session.run([tf.compat.v1.global_variables_initializer(), tf.compat.v1.local_variables_initializer()])
        for batch in batches:
            session.run(update, {tokens: batch})
        return session.run([weights, step])


@pytest.mark.oldest
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_a_v1_optimizer_trains_as_one_process_does(passes):
    options = {"backward_passes_per_step": passes, "sparse_as_dense": passes > 1}
    weights, step = train_in_session(
        own_part(TOKENS),
        lambda plain: hvd.DistributedOptimizer(plain, average_aggregated_gradients=True, **options),
    )
    assert_close(weights, train_in_session(TOKENS.reshape(-1, 4 * passes), lambda plain: plain)[0])
    assert step == len(TOKENS)


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(("op", "expected"), [(hvd.Adasum, [-2, -2]), (hvd.Average, [-1, -1])])
@on_ranks
def test_a_v1_optimizer_combines_after_all_passes_of_a_step(mode, op, expected):
    weight = tf.Variable([0.0, 0.0])
    plain = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(plain, op=op, backward_passes_per_step=2)

    def one_pass():
        optimizer.minimize(lambda: tf.reduce_sum(weight * tf.one_hot(hvd.rank(), 2)), var_list=[weight])

    run = traced(mode, one_pass)
    for step in 1, 2:
        run()
        run()
        assert as_lists(weight) == [step * value for value in expected]


def assert_normalizes_as_one_process(mode):
    # The mean is large beside the spread, and the ranks' batches differ in size.
    batch = tf.constant(np.random.default_rng(0).normal(100, 1, (5, 2, 3)), tf.float32)
    own = slice(2, None) if hvd.rank() else slice(2)

    def results(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, x, tf.sin(y)), layer.moving_mean + 0, layer.moving_variance + 0

    plain, synced = tf.keras.layers.BatchNormalization(momentum=0.5), hvd.SyncBatchNormalization(momentum=0.5)
    synced.build(batch.shape)
    actual = traced(mode, lambda: results(synced, batch[own]))()
    y, gradient, mean, variance = results(plain, batch - 100)  # The plain layer is exact only near zero.
    assert_close(actual, [y[own], gradient[own], mean + 50, variance], 1e-4)
    assert type(synced).from_config(synced.get_config()).momentum == 0.5


@on_ranks
def test_sync_batch_normalization_leaves_out_masked_rows():
    rows = tf.constant([[[4.0 * hvd.rank()], [99.0]]])
    result = hvd.SyncBatchNormalization(epsilon=1e-9)(rows, training=True, mask=tf.constant([[True, False]]))
    assert_close(result[0, 0], [2 * hvd.rank() - 1])


@in_tf2_modes
@on_ranks
def test_sync_batch_normalization(mode):
    assert_normalizes_as_one_process(mode)
    with pytest.raises(ValueError, match="no fused form"):
        hvd.SyncBatchNormalization(fused=True)
