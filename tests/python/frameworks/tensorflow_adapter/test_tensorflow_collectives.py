import numpy as np
import pytest
import tensorflow as tf

import hvdcpp.tensorflow as hvd
from hvdcpp.tensorflow import _xla
from support.job import on_ranks
from support.tensorflow_modes import as_lists, evaluate, in_every_mode, traced, without_xla


def own(*values):
    return tf.constant(values, tf.float32) * (hvd.rank() + 1)


def all_five(x):
    return [hvd.allreduce(x), hvd.allgather(x), hvd.broadcast(x, 1), hvd.alltoall(x), hvd.reducescatter(x)]


def results_of_all_five():
    """For `own(1, 2)`."""
    return [[1.5, 3], [1, 2, 2, 4], [2, 4], [[1, 2], [2, 4]][hvd.rank()], [[1.5], [3]][hvd.rank()]]


@pytest.mark.every_backend
@in_every_mode
@on_ranks
def test_each_collective(mode):
    assert evaluate(mode, lambda: all_five(own(1, 2))) == results_of_all_five()


@in_every_mode
@on_ranks
def test_a_group_may_hold_any_dtypes(mode):
    numbers = (
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64 half bfloat16 float32 float64 complex64 complex128"
    )
    dtypes = list(map(tf.as_dtype, numbers.split()))

    def program():
        sums = hvd.grouped_allreduce([tf.cast(own(1), dtype) for dtype in dtypes], op=hvd.Sum)
        assert [total.dtype for total in sums] == dtypes
        return [tf.cast(total, tf.complex128) for total in sums], hvd.allgather(hvd.rank() == 1)

    assert evaluate(mode, program) == ([[3]] * len(dtypes), [False, True])


@in_every_mode
@on_ranks
def test_ops_factors_and_compression(mode):
    def program():
        x = own(2, -3)
        return [
            *(hvd.allreduce(x, op=op) for op in (hvd.Min, hvd.Max, hvd.Product)),
            hvd.allreduce(tf.one_hot(hvd.rank(), 2), op=hvd.Adasum),
            hvd.allreduce(tf.ones([], tf.float64), op=hvd.Sum, prescale_factor=0.1, postscale_factor=4),
            hvd.allreduce(tf.constant(1 + 2**-12), compression=hvd.Compression.fp16),
            hvd.allreduce(tf.constant(2.0**20 + 1), compression=hvd.Compression.bf16),
            hvd.allreduce(x, compression=hvd.Compression.int8, name='a "name", with/anything'),
            hvd.grouped_reducescatter([own(1, 2, 3)], op=hvd.Sum)[0],
        ]

    scattered = [[3, 6], [9]][hvd.rank()]
    assert evaluate(mode, program) == [[2, -6], [4, -3], [8, 18], [1, 1], 0.8, 1, 2**20, [3, -4.5], scattered]


@without_xla
@on_ranks
def test_uneven_rows(mode):
    rank = hvd.rank()

    def program():
        splits = tf.constant([[3, 0], [1, 1]][rank])
        return hvd.grouped_allgather([tf.ones([2 * rank, 1]), tf.zeros([0])]), hvd.alltoall(
            own(1, 2, 3), splits
        )

    exchanged = [([1, 2, 3, 2], [3, 1]), ([4], [0, 1])][rank]
    assert evaluate(mode, program) == ([[[1], [1]], []], exchanged)


@in_every_mode
@on_ranks
def test_sparse_and_dense_tensors_mix(mode):
    def program():
        slices = tf.IndexedSlices(own(2)[None], tf.constant([2 * hvd.rank()]), tf.constant([3, 1]))
        sparse, dense = hvd.grouped_allreduce([slices, own(2)])
        return sparse.values, sparse.indices, dense

    assert evaluate(mode, program) == ([[1], [2]], [0, 2], [3])


@pytest.mark.oldest
@on_ranks
def test_shapes_are_known_while_tracing():
    def shapes(shape):
        results = tf.function(all_five, autograph=False).get_concrete_function(tf.TensorSpec(shape)).outputs
        return [None if result.shape.rank is None else result.shape.as_list() for result in results]

    assert shapes([4, 3]) == [[4, 3], [None, 3], [4, 3], [None, 3], [None, 3]]
    assert shapes(None) == [None] * 5


@on_ranks
def test_xla_takes_unknown_dimensions():
    compiled = tf.function(
        all_five, input_signature=[tf.TensorSpec([None])], jit_compile=True, autograph=False
    )
    assert as_lists(compiled(own(1, 2))) == results_of_all_five()


def gradients_of_all_five():
    x = own(1, 2)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        results = [*all_five(x), hvd.reducescatter(x, op=hvd.Sum, prescale_factor=3)]
    weights = [own(*range(1, rows + 1)) for rows in (2, 4, 2, 2, 1, 1)]
    return [tape.gradient(result, x, weight) for result, weight in zip(results, weights)]


def expected_gradients():
    return [
        [[1.5, 3], [1.5, 3], [0, 0], [1, 2], [1, 2], [6, 12]],
        [[1.5, 3], [4.5, 6], [1.5, 3], [2, 4], [1, 2], [6, 12]],
    ][hvd.rank()]


@in_every_mode
@on_ranks
def test_gradients(mode):
    assert evaluate(mode, gradients_of_all_five) == expected_gradients()


@pytest.mark.parametrize("mode", ["function", "compiled"])
@on_ranks
def test_the_gradient_of_a_traced_function(mode):
    x = own(1, 2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result, _ = traced(mode, lambda x: hvd.grouped_allgather([x, tf.cast(x, tf.int32)]))(x)
    assert as_lists(tape.gradient(result, x, own(1, 2, 3, 4))) == expected_gradients()[1]


@without_xla
@on_ranks
def test_gradients_of_uneven_rows(mode):
    rank = hvd.rank()

    def program():
        x, y = tf.ones([1 + rank]), tf.ones([3])
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            results = [hvd.allgather(x), hvd.alltoall(y, [1, rank])[0]]
        return tape.gradient(results, [x, y], [own(2, 4, 6), own(5, 6)[: 2 - rank]])

    assert evaluate(mode, program) == [[[3], [5, 0, 0]], [[6, 9], [6, 10, 0]]][rank]


@pytest.mark.parametrize("mode", ["eager", "function"])
@on_ranks
def test_the_way_of_gpu_tensors_with_the_cpu_in_their_place(mode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_xla, "_is_on_gpu", lambda tensor: True)
        graph = traced("function", lambda: hvd.allreduce(own(1))).get_concrete_function().graph
        assert "XlaCallModule" in {op.type for op in graph.get_operations()}
        assert evaluate(mode, gradients_of_all_five) == expected_gradients()


@pytest.mark.oldest
@on_ranks
def test_an_input_that_is_used_again_is_not_overwritten():
    variable = tf.Variable(tf.fill([1 << 16], 1.0 + hvd.rank()))

    def program():
        kept, spent = variable * 2, variable * 3
        results = hvd.grouped_allreduce([variable, kept, spent, kept], op=hvd.Sum)
        with tf.control_dependencies(results):
            return [tf.reduce_mean(tensor) for tensor in (*results, kept + 0.5, variable)]

    for mode in "eager", "function":
        assert evaluate(mode, program) == [3, 6, 9, 6, 2.5 + 2 * hvd.rank(), 1 + hvd.rank()]


@pytest.mark.oldest
@pytest.mark.every_backend
@on_ranks
def test_ranks_may_trace_and_run_in_opposite_orders():
    # There are more calls than threads, so a kernel that blocked would hang.
    numbers = list(range(40))[:: 1 - 2 * hvd.rank()]

    def program():
        return {i: hvd.allreduce(own(i), op=hvd.Sum, name=f"number{i}") for i in numbers}

    assert evaluate("function", program) == {i: [3 * i] for i in numbers}


@in_every_mode
@on_ranks
def test_loops_and_branches(mode):
    def body(i, x):
        return i + 1, tf.cond(
            tf.equal(i % 2, 0), lambda: hvd.allreduce(x, op=hvd.Sum), lambda: hvd.broadcast(x, 0) + 1
        )

    def program():
        # Only one rank has this branch, which shifts the numbers that TensorFlow gives to inlined nodes.
        has_branch = hvd.rank() == 0 and mode != "compiled"
        start = tf.cond(own(1)[0] > 0, lambda: own(1), lambda: own(0), name="alone") if has_branch else own(1)
        return tf.while_loop(lambda i, _: i < 3, body, [0, start], name="loop")[1]

    assert evaluate(mode, program) == [8]


def call_twice(inner_mode):
    """Two independent calls of one function, which become ready in another order on each rank."""
    total = traced(inner_mode, lambda x: hvd.allreduce(x, op=hvd.Sum))
    slow, quick = 0 * tf.reduce_max(tf.linalg.inv(tf.eye(64) + tf.random.uniform([]))), 0.0
    first, second = (slow, quick) if hvd.rank() else (quick, slow)
    return total(own(1) + first), total(own(100) + second)


@without_xla
@on_ranks
def test_two_calls_of_an_inner_function_meet_their_own_partners(mode):
    assert evaluate(mode, lambda: call_twice("function")) == ([3], [300])


@on_ranks
def test_two_calls_of_a_compiled_function_take_turns_or_are_refused():
    assert evaluate("function", lambda: call_twice("compiled")) == ([3], [300])
    for outer, inner in ("compiled", "function"), ("compiled", "compiled"), ("session", "compiled"):
        with pytest.raises(ValueError, match=r"HvdcppAllreduce_x_0' is in an inner tf\.function"):
            evaluate(outer, lambda inner=inner: call_twice(inner))
    total = traced("function", lambda x: hvd.allreduce(x, op=hvd.Sum))
    assert evaluate(
        "compiled", lambda: tf.cond(own(1)[0] > 0, lambda: total(own(1)), lambda: total(own(2)))
    ) == [3]


@on_ranks
def test_compiled_calls_keep_their_order_whatever_the_data_flow():
    def program():
        matrix = tf.eye(16) * own(2)
        slow, quick = tf.reduce_max(matrix @ matrix @ matrix), own(2)[0]
        first, second = (slow, quick) if hvd.rank() else (quick, slow)
        return hvd.allreduce(first, name="first"), hvd.allreduce(second, name="second")

    assert evaluate("compiled", program) == (33, 6)


@pytest.mark.oldest
@pytest.mark.parametrize("has_v2_loops", [False, True])
@on_ranks
def test_parallel_iterations_of_nested_loops_in_a_session(has_v2_loops):
    def loop(term):
        return tf.compat.v1.while_loop(lambda i, _: i < 5, lambda i, s: (i + 1, s + term(i)), [0, 0])[1]

    def program():
        return loop(lambda i: loop(lambda j: hvd.allreduce((5 * i + j) ** (1 + hvd.rank()), op=hvd.Product)))

    if not has_v2_loops:
        tf.compat.v1.disable_control_flow_v2()
    try:
        assert evaluate("session", program) == sum(n**3 for n in range(25))
    finally:
        tf.compat.v1.enable_control_flow_v2()


@pytest.mark.parametrize("mode", ["function", "compiled"])
@on_ranks
def test_captured_tensors_match_though_one_rank_has_traced_more(mode):
    small, large = own(2), tf.fill([1000], own(4)[0])
    if hvd.rank() == 0:
        evaluate("function", lambda: small + large)
    assert evaluate(mode, lambda: [hvd.allreduce(small)[0], hvd.allreduce(large)[0]]) == [3, 6]


@pytest.mark.oldest
@on_ranks
def test_a_result_takes_the_memory_of_an_input_that_is_spent():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(tf.float32)
        result = tf.reduce_sum(hvd.allreduce(tf.fill([1 << 16], given, name="input"), name="result"))
        options, trace = tf.compat.v1.RunOptions(trace_level="FULL_TRACE"), tf.compat.v1.RunMetadata()
        assert session.run(result, {given: hvd.rank()}, options, trace) == 1 << 15
    nodes = {
        node.node_name: node
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
        if node.output
    }
    first, second = (
        nodes[name].output[0].tensor_description.allocation_description for name in ("input", "result")
    )
    assert first.ptr == second.ptr != 0


@without_xla
@on_ranks
def test_name_scopes_can_be_ignored(mode):
    def program():
        with tf.name_scope(f"rank{hvd.rank()}"):
            return hvd.allreduce(own(2), name="sum", ignore_name_scope=True)

    assert evaluate(mode, program) == [3]


@in_every_mode
@on_ranks
def test_process_sets_and_queries(mode):
    rank = hvd.rank()
    sets = [hvd.add_process_set([member]) for member in (0, 1)]
    last = sets[1].process_set_id

    def program():
        inclusion = [hvd.process_set_included_op(number) for number in (last, 99)]
        sizes = [hvd.size_op(), hvd.size_op(last), hvd.local_size_op()]
        alone = hvd.allgather(own(1), process_set=sets[rank])
        return [hvd.rank_op(), hvd.local_rank_op(), *inclusion, *sizes, alone]

    assert evaluate(mode, program) == [rank, rank, rank, -2, 2, 1, 2, [rank + 1]]
    assert hvd.allgather_object(rank, process_set=sets[rank]) == [rank]


@without_xla
@on_ranks
def test_join(mode):
    def program():
        slices = tf.IndexedSlices(own(3), tf.constant([0]))
        results = [hvd.allreduce(own(3)), hvd.allreduce(slices).values] if hvd.rank() else []
        with tf.control_dependencies(results if mode == "session" else []):
            last = hvd.join()
        with tf.control_dependencies([last] if mode == "session" else []):
            return results, last, hvd.allreduce(own(2), name="afterwards")

    assert evaluate(mode, program) == ([[3], [3]] if hvd.rank() else [], 1, [3])


@in_every_mode
@on_ranks
def test_variables_are_broadcast(mode):
    variables = []

    def program():
        with tf.init_scope():
            variables[:] = variables or [
                tf.Variable(own(1)),
                tf.Variable(hvd.rank() == 1),
                tf.Variable(own(5)),
            ]
        with tf.control_dependencies([op for op in [hvd.broadcast_variables(variables[:2], 1)] if op]):
            return [*(variable.read_value() for variable in variables[:2]), *hvd.broadcast_(variables[2:], 0)]

    assert evaluate(mode, program) == [[2], True, [5]]


@pytest.mark.oldest
@on_ranks
def test_the_hook_of_a_monitored_session_and_objects():
    with tf.Graph().as_default():
        variable = tf.compat.v1.Variable(own(1), use_resource=False)
        with tf.compat.v1.train.SingularMonitoredSession([hvd.BroadcastGlobalVariablesHook(1)]) as session:
            np.testing.assert_equal(session.run(variable), [2])
            assert hvd.broadcast_object({"rank": hvd.rank()}, 1, session) == {"rank": 1}
    assert hvd.broadcast_object_fn(1)(hvd.rank()) == 1
    assert hvd.allgather_object(hvd.rank()) == [0, 1]
