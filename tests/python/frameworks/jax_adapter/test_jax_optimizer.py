import gc
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hvdcpp.jax as hvd
from support import processes
from support.job import on_ranks
from support.setups import shared_memory

OPTIMIZERS = {
    "clipped-adamw": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05)),
    "accumulating": lambda: optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "polyak": lambda: optax.polyak_sgd(),
    "line-search": lambda: optax.chain(
        optax.sgd(5.0), optax.scale_by_backtracking_linesearch(10, store_grad=True)
    ),
}


def loss(params, batch):
    return jnp.mean((jnp.tanh(batch[:, :3] @ params["weight"] + params["bias"]) - batch[:, 3]) ** 2)


def train(optimizer, batches, passes_extra_args=False):
    def step(carry, batch):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params, batch)
        extra_args = {"value": value, "grad": gradient, "value_fn": loss, "batch": batch}
        updates, state = optimizer.update(
            gradient, state, params, **(extra_args if passes_extra_args else {})
        )
        return (optax.apply_updates(params, updates), state), None

    params = {"weight": np.full(3, 0.1, np.float32), "bias": np.float32(0)}
    return jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0])()


def compare_with_one_process(kind, **options):
    batches = np.random.default_rng(0).normal(size=(6, 8, 4)).astype(np.float32)
    passes_extra_args = kind in ("polyak", "line-search")
    expected = train(OPTIMIZERS[kind](), batches, passes_extra_args)
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS[kind](), **options)
    params = train(optimizer, batches[:, hvd.rank() :: 2], passes_extra_args)
    jax.tree.map(lambda own, whole: assert_allclose(own, whole, rtol=1e-3, atol=1e-5), params, expected)
    jax.tree.map(assert_array_equal, params, hvd.broadcast(params))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks
def test_the_weights_are_those_of_one_process_on_the_whole_batch(kind):
    compare_with_one_process(kind)


@pytest.mark.every_backend
@on_ranks
def test_a_predivide_factor_changes_nothing():
    compare_with_one_process("clipped-adamw", gradient_predivide_factor=4)


@on_ranks
def test_options():
    def update(gradient, **options):
        optimizer = hvd.DistributedOptimizer(optax.sgd(1.0), **options)
        return optimizer.update(jnp.array(gradient), optimizer.init(0.0), unknown=1)[0].tolist()

    assert update(1.0 + hvd.rank(), op=hvd.Sum) == -3
    assert update(1.0038, compression=hvd.Compression.bf16) == -1
    # Adasum adds what is orthogonal, and averages what is parallel.
    assert update([[1.0, 0.0], [0.0, 2.0]][hvd.rank()], op=hvd.Adasum) == [-1, -2]
    assert update([1.0, 2.0], op=hvd.Adasum) == [-1, -2]
    assert update(1.0 + hvd.rank(), process_set=hvd.add_process_set([1])) == -1 - hvd.rank()


@on_ranks
def test_gradients_that_the_transformation_asks_for_are_reduced():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda _, state, params, grad_fn: (grad_fn(2.0), state)
    )
    update, _ = hvd.DistributedOptimizer(inner).update(0.0, (), grad_fn=lambda x: x * hvd.rank())
    assert update == 1


@pytest.mark.parametrize("compiles", [False, True])
@on_ranks
def test_weights_that_differ_are_reported(compiles):
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1))
    update = jax.jit(optimizer.update) if compiles else optimizer.update
    params = {"same": jnp.ones(2), "own": jnp.full(2, 1.0 * hvd.rank())}
    update(params, optimizer.init(params), params)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"weights differ before step 2, in '\['own'\]'"):
        update(params, optimizer.init(params), params)
    params = hvd.broadcast(params)
    update(params, optimizer.init(params), params)


@on_ranks
def test_parameters_may_hold_what_is_no_array():
    model = {
        "weight": jnp.ones(()),
        "activation": jax.nn.relu,
        "dtype": jnp.float32,
        "key": jax.random.key(0),
    }
    assert hvd.DistributedOptimizer(optax.identity()).update(1.0 * hvd.rank(), (), model)[0] == 0.5


@pytest.mark.parametrize("second", ["optimizer", "model", "optimizer-made-in-each-step"])
@on_ranks
def test_each_of_two_has_its_own_replica_check(second):
    def make():
        return hvd.DistributedOptimizer(optax.identity())

    _only_here = make() if hvd.rank() else None
    first, other = make(), make()
    same, own = jnp.ones(2), jnp.full(3 if second == "model" else 2, 1.0 * hvd.rank())

    def step():
        first.update(same, (), same)
        {"optimizer": other, "model": first}.get(second, make()).update(own, (), own)

    gc.disable()  # Collecting an earlier test's optimizer would free another number, and delay the check.
    try:
        step()
        with pytest.raises(hvd.HorovodInternalError, match="weights differ before step 2"):
            step()
    finally:
        gc.enable()


@on_ranks
def test_an_update_can_be_batched_and_differentiated():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.25))

    def stepped(weight):
        return weight + optimizer.update(weight * 2 * hvd.rank(), optimizer.init(weight), weight)[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(stepped)))(jnp.array([4.0, 8.0]))
    assert (values.tolist(), slopes.tolist()) == ([3, 6], [1 - hvd.rank() / 2] * 2)


def test_the_example_learns_the_digits(tmp_path):
    example = Path(__file__).parents[4] / "examples" / "jax_digits.py"
    process = processes.start(
        [*shared_memory(2).launcher, sys.executable, str(example)], tmp_path / "log", {}
    )
    try:
        exit_code = process.wait(timeout=170)
    finally:
        processes.end(process)
    output = (tmp_path / "log").read_text()
    assert exit_code == 0, output
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.93
