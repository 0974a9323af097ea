"""Unnamed calls meet their own partners, however XLA would like to order, merge or drop them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize

import hvdcpp.jax as hvd
import hvdcpp.numpy
from support.job import on_ranks


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


def late(x):
    """`x`, but only after a computation that XLA cannot leave out."""
    matrix = jnp.full((128, 128), x)
    return x + jnp.minimum(jnp.abs(jnp.sin(matrix @ matrix)).sum(), 0)


@pytest.mark.every_backend
@on_ranks
def test_different_data_flow_on_each_rank():
    rank = hvd.rank()
    inner = jax.jit(total)

    @jax.jit
    def run(x):
        values = [late(x + i) if i % 2 == rank else x + i for i in range(12)]
        results = [(inner if i % 3 else total)(value) for i, value in enumerate(values)]
        return results[:: 1 - 2 * rank]

    for step in range(30):
        assert run(float(step))[:: 1 - 2 * rank] == [2 * (step + i) for i in range(12)]


@on_ranks
def test_gradients_of_different_data_flow_on_each_rank():
    def loss(x):
        terms = [(i + 1) * total(late(x[i]) if i % 2 == hvd.rank() else x[i]) for i in range(6)]
        return sum(terms[:: 1 - 2 * hvd.rank()])

    for gradient in (jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss))):
        assert gradient([1.0] * 6) == [2, 4, 6, 8, 10, 12]


@on_ranks
def test_calls_that_one_rank_could_drop_or_merge():
    @jax.jit
    def run(x, y):
        first, second = total(x), total(x if hvd.rank() == 0 else y)
        return total(3 * x), [first, second][hvd.rank()]

    assert run(1.0, 10.0) == (6, [2, 11][hvd.rank()])


@on_ranks
def test_a_result_that_one_rank_leaves_out_of_its_loss_has_a_gradient_on_all():
    def loss(x):
        first, second = total(x[0]), total(x[1])
        return [first, 10 * second][hvd.rank()]

    assert jax.jit(jax.grad(loss))([1.0, 1.0]) == [1, 10]


@on_ranks
def test_a_call_stays_in_a_differentiated_loop_in_which_its_operand_changes_on_one_rank():
    def loss(weight, constant):
        def body(carry, step):
            return carry + weight * total(step if hvd.rank() else constant), None

        return jax.lax.scan(body, 0.0, jnp.arange(3.0))[0] + weight * total(100.0)

    for function in (loss, jax.checkpoint(loss)):
        assert jax.jit(jax.grad(function))(1.0, 10.0) == 233


@on_ranks
def test_ranks_that_trace_differently():
    run = jax.jit(total)
    if hvd.rank() == 0:
        jax.eval_shape(hvd.allgather, 1.0)
        jax.jit(hvd.broadcast).lower(1.0).compile()
    for step in range(4):
        variants = [run, jax.jit(lambda x: total(x)), total, run.lower(1.0).compile()]
        assert variants[step * hvd.rank()](float(step)) == 2 * step


@on_ranks
def test_a_program_that_was_serialized_raises_its_own_errors():
    compiled = jax.jit(total).lower(np.ones(1 + hvd.rank(), np.float32)).compile()
    with pytest.raises(hvd.HorovodInternalError, match="disagree on the shape"):
        deserialize_and_load(*serialize(compiled))(np.ones(1 + hvd.rank(), np.float32))


@on_ranks
def test_programs_and_calls_from_python_keep_their_order():
    slow, quick = jax.jit(lambda x: total(late(x))), jax.jit(total)
    results = []
    for step in range(20):
        results.append([slow, quick][hvd.rank()](1.0 * step))
        assert hvdcpp.numpy.allreduce(np.float32(100), op=hvd.Sum) == 200
        assert hvd.broadcast_object(step * hvd.rank(), 1) == step
    assert results == [2 * step for step in range(20)]


@on_ranks
def test_join_comes_after_the_programs_before_it():
    run = jax.jit(lambda x: total(late(x)))
    results = [run(1.0) for _ in range(2 + 2 * hvd.rank())]
    hvd.join()
    assert results == [2, 2, 1, 1][: len(results)]


@on_ranks
def test_threads_that_take_turns():
    run = jax.jit(lambda x: total(late(x)))
    with ThreadPoolExecutor(1) as other:
        results = [
            other.submit(run, 1.0 * i).result() if i % 2 == hvd.rank() else run(1.0 * i) for i in range(6)
        ]
    assert results == [0, 2, 4, 6, 8, 10]
