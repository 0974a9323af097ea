import contextlib
import functools
import os
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvdcpp.jax as hvd
from support.job import on_ranks
from support.script import hvdrun, run_script

DISAGREEMENTS = {
    "the shape": lambda x, rank: hvd.allreduce(x[: 1 + rank]),
    "the op": lambda x, rank: hvd.allreduce(x, op=[hvd.Sum, hvd.Max][rank]),
    "the kind of operation": lambda x, rank: [hvd.allreduce, hvd.broadcast][rank](x),
    "the leaves of the pytree": lambda x, rank: hvd.allreduce({"ab"[rank]: x}),
    "the number of rows": lambda x, rank: hvd.allgather(x[: 1 + rank]),
    "the leaves": lambda x, rank: hvd.alltoall([x] * (1 + rank)),
    # Each rank differentiates another of the two calls, and their gradients have one shape.
    "what the call computes": lambda x, rank: jax.grad(
        lambda own: sum(hvd.allreduce(each).sum() for each in [own, x][:: 1 - 2 * rank])
    )(x),
}


@contextlib.contextmanager
def raises_collective_error(match):
    with pytest.raises(jax.errors.JaxRuntimeError, match=match) as caught:
        yield
    assert isinstance(caught.value, hvd.HorovodInternalError)


@pytest.mark.parametrize("subject", DISAGREEMENTS)
@on_ranks
def test_a_mismatch_is_raised_by_its_own_call_and_the_job_goes_on(subject):
    def program(matrix):
        DISAGREEMENTS[subject]((matrix @ matrix)[0], hvd.rank())
        return hvd.allreduce(matrix[0, 0])

    # JAX runs a cheap program on the calling thread, and a costly one on another.
    size = [2, 256][hvd.rank()]
    with raises_collective_error(f"ranks disagree on {subject}"):
        jax.jit(lambda m: program((m @ m)[:2, :2]))(np.ones((size, size), np.float32))
    assert hvd.allreduce(float(hvd.rank())) == 0.5
    jax.effects_barrier()


@on_ranks
def test_bad_arguments():
    x = np.ones(3, np.float32)
    for call, words in [
        (lambda: hvd.allreduce({"a": "text"}), r"\['a'\] is of type str"),
        (lambda: hvd.allreduce(jax.random.key(0)), "has the dtype key"),
        (lambda: hvd.broadcast(x.astype(jnp.float8_e5m2)), "has the dtype float8_e5m2"),
        (lambda: hvd.allreduce(x, name=1), "name must be a string"),
        (lambda: hvd.allreduce(x, op=20), "op is 20"),
        (lambda: hvd.allreduce(x, op=hvd.BitwiseOr), "not defined for float32"),
        (lambda: hvd.allreduce(x, process_set=hvd.ProcessSet([0])), "is not registered"),
        (lambda: jax.jit(lambda s: hvd.allreduce(x, prescale_factor=s))(2.0), "cannot be a traced value"),
        (lambda: hvd.broadcast(x, 2), "invalid root rank 2"),
        (lambda: hvd.reducescatter(1.0), "is a scalar"),
        (lambda: hvd.alltoall(x), "3 rows of the array do not divide"),
        (lambda: hvd.alltoall(x, [2, 2]), "sum to at most the 3 rows"),
        (lambda: jax.jit(lambda x: hvd.alltoall(x, [1, 2]))(x), "Call it outside jit"),
        (lambda: jax.grad(lambda x: hvd.allreduce(x, op=hvd.Max))(1.0), "stop_gradient"),
        (lambda: jax.vmap(lambda x: hvd.allreduce(x, op=hvd.Adasum))(x), "cannot be batched"),
        (lambda: hvd.DistributedOptimizer(len), "is no gradient transformation"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert hvd.allreduce(float(hvd.rank())) == 0.5


def test_a_jax_with_other_internals_is_named(monkeypatch):
    monkeypatch.delattr("jax._src.effects.Effect")
    with pytest.raises(ImportError, match=f"does not work with jax {jax.__version__}.*pip install"):
        runpy.run_path(hvd._compat.__file__)


@on_ranks
def test_a_compiled_function_needs_init():
    run = jax.jit(hvd.allreduce)
    run(1.0)
    hvd.shutdown()
    with raises_collective_error(r"use hvd\.init\(\)"):
        run(1.0)
    hvd.init()
    assert run(float(hvd.rank())) == 0.5


@on_ranks
def test_a_deadlock_names_both_calls():
    names = ["first", "second"][:: 1 - 2 * hvd.rank()]
    with raises_collective_error("(?s)deadlock.*'first'.*'second'"):
        jax.jit(lambda m: [hvd.allreduce(m @ m, name=name) for name in names])(np.ones((256, 256)))
    hvd.shutdown()
    hvd.init()


def train_and_lose_a_rank(mark):
    import optax

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0, momentum=0.5))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weight, moments):
        update, moments = optimizer.update(jnp.float32(2 * hvd.rank()), moments, weight)
        return weight + update, moments

    @hvd.elastic.run
    def train(state):
        while state.step < 4:
            if state.step == 2 and hvd.rank() == 1 and not mark.exists():
                mark.touch()
                os._exit(3)
            state.weight, state.moments = step(state.weight, state.moments)
            state.step += 1
            state.commit(wait=True)

    weight = jnp.float32(hvd.rank())
    state = hvd.elastic.ObjectState(
        weight=weight, moments=optimizer.init(weight), key=jax.random.key(1), step=0
    )
    train(state)
    assert state.key == jax.random.key(1)
    print(f"rank {hvd.rank()} ends at {state.weight}")


def test_an_elastic_job_goes_on_after_a_death(tmp_path):
    launcher = [*hvdrun(2)[:-1], "--min-np", "2", sys.executable]
    finished = run_script(launcher, train_and_lose_a_rank, tmp_path / "died", time_limit=170)
    assert finished.exit_code == 0
    assert (tmp_path / "died").exists()
    assert finished.output.count("ends at -6.125") == 2
    assert "Traceback" not in finished.output


@on_ranks
def test_a_rank_that_has_left_is_named():
    if hvd.rank() == 0:
        with raises_collective_error("rank 1.*Horovod has been shut down"):
            jax.jit(hvd.allreduce)(1.0)
    hvd.shutdown()
    hvd.init()
