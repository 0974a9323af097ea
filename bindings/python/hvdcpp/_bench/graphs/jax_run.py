"""Races DistributedOptimizer against JAX's own collectives between processes, which run on Gloo."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hvdcpp.jax as hvd
from hvdcpp._bench import report, sizes
from hvdcpp._bench.graphs import engines
from hvdcpp._bench.graphs.models import Operations, Task
from hvdcpp._bench.together import OURS
from hvdcpp._core.frameworks import require

optax = require("--framework jax", "optax", "0.2", "optax")

_PEER = "Gloo"
# XLA places the all-reduces of the first. The others call `pmean`: on the gradients, or on one vector of all.
_SHARDED_JIT, _SHARD_MAP, _FLAT = _FORMS = "Gloo sharded jit", "Gloo shard_map", "Gloo one vector"
_AXIS = "ranks"
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)

_OPERATIONS = Operations(
    einsum=jnp.einsum,
    reshape=jnp.reshape,
    unstack=jnp.unstack,
    mean=jnp.mean,
    rsqrt=jax.lax.rsqrt,
    tanh=jnp.tanh,
    gelu=partial(jax.nn.gelu, approximate=False),
    softmax=jax.nn.softmax,
    look_up=lambda table, rows: table[rows],
    cross_entropy=optax.softmax_cross_entropy_with_integer_labels,
)


def _optimizer(task: Task) -> Any:
    if task.uses_adamw:
        return optax.adamw(sizes.ADAMW_RATE, weight_decay=sizes.WEIGHT_DECAY)
    return optax.sgd(sizes.SGD_RATE, sizes.MOMENTUM)


def _spread(mesh: Any, array: Any, how: Any = _WHOLE) -> Any:
    return jax.make_array_from_process_local_data(NamedSharding(mesh, how), np.array(array))


def _mean_gradient(form: str, loss: Callable[[Any, Any], Any], mesh: Any) -> Any:
    """A function of the weights and of an array with a row for each rank's batch."""
    if form == _SHARDED_JIT:
        return jax.grad(lambda weights, batches: jax.vmap(partial(loss, weights))(batches).mean())

    def on_a_rank(weights: Any, batches: Any) -> Any:
        gradients = jax.grad(loss)(weights, batches[0])
        if form == _SHARD_MAP:
            return jax.lax.pmean(gradients, _AXIS)
        vector, unravel = ravel_pytree(gradients)
        return unravel(jax.lax.pmean(vector, _AXIS))

    return jax.shard_map(on_a_rank, mesh=mesh, in_specs=(_WHOLE, _SPLIT), out_specs=_WHOLE, check_vma=False)


def _make_engine(engine: str, task: Task) -> engines.Engine:
    optimizer = hvd.DistributedOptimizer(_optimizer(task)) if engine == OURS else _optimizer(task)
    loss = partial(task.loss, _OPERATIONS)
    weights = [jnp.array(weight) for weight in task.weights]
    state = weights, optimizer.init(weights)
    if engine in _FORMS:
        mesh = Mesh(jax.devices(), (_AXIS,))
        state, batch = jax.tree.map(partial(_spread, mesh), state), _spread(mesh, task.batch[None], _SPLIT)
        gradient = _mean_gradient(engine, loss, mesh)
    else:
        batch, gradient = jnp.array(task.batch), jax.grad(loss)

    def update(state: Any, batch: Any) -> Any:
        weights, slots = state
        changes, slots = optimizer.update(gradient(weights, batch), slots, weights)
        return optax.apply_updates(weights, changes), slots

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, batch))

    return engines.Engine(step, lambda: [np.array(weight.addressable_data(0)) for weight in state[0]])


def _start_gloo() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    with engines.starting("jax.distributed") as (address, *_):
        jax.distributed.initialize(
            address,
            hvd.size(),
            hvd.rank(),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if hvd.local_size() == hvd.size() else None,
        )
        jax.devices()


def run(options: Namespace) -> None:
    threads = engines.threads()
    os.environ["PJRT_NPROC"] = str(threads)  # XLA has no other setting for the size of its thread pool.
    _start_gloo()
    context = report.introduce(
        options, "jax", jax.__version__, threads, {_PEER: f"of jax {jax.__version__}"}, {}
    )
    report.train(options, context, _PEER, lambda name: engines.race(name, options, _FORMS, _make_engine))
