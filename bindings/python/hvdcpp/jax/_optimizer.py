"""`DistributedOptimizer`, which wraps a gradient transformation of optax."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from hvdcpp._core import Adasum, Average, Sum
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.frameworks import require
from hvdcpp._core.ops import read_op
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._core.session import is_initialized
from hvdcpp.jax._collectives import allreduce
from hvdcpp.jax._replicas import check_replicas

_Reduce = Callable[[Any], Any]

# The `update` of each living optimizer, by its number. Numbers are used again, since `inject_hyperparams`
# builds its optimizer anew in each step, and the replica check must go on counting.
_updates: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


def _whole_objective(value_fn: Callable[..., Any], reduce: _Reduce) -> Callable[..., Any]:
    """`value_fn` over all ranks' data. All pass the same parameters, so its gradient is reduced as well."""

    # optax reads the signature, to learn which extra arguments to pass on.
    @functools.wraps(value_fn)
    def whole_value_fn(params: Any, *args: Any, **kwargs: Any) -> Any:
        def own(point: Any) -> Any:
            return value_fn(point, *args, **kwargs)

        def whole_jvp(points: tuple[Any], directions: tuple[Any]) -> tuple[Any, Any]:
            value, gradient = reduce(jax.value_and_grad(own)(*points))
            slopes = jax.tree.map(lambda a, b: jnp.sum(a * b).real, gradient, *directions)
            return value, jnp.asarray(sum(jax.tree.leaves(slopes)), value.dtype)

        whole = jax.custom_jvp(lambda point: reduce(own(point)))
        whole.defjvp(whole_jvp)
        return whole(params)

    return whole_value_fn


def _for_whole_batch(extra_args: dict[str, Any], reduce: _Reduce) -> dict[str, Any]:
    """Reduces those of optax's extra arguments that depend on a rank's data."""
    whole = dict(extra_args)
    if arrays := {key: whole[key] for key in ("value", "grad") if key in whole}:
        whole.update(reduce(arrays))
    if whole.get("value_fn") is not None:
        whole["value_fn"] = _whole_objective(whole["value_fn"], reduce)
    if (grad_fn := whole.get("grad_fn")) is not None:
        whole["grad_fn"] = lambda *args, **kwargs: reduce(grad_fn(*args, **kwargs))
    return whole


def DistributedOptimizer(
    transformation: Any,
    *,
    op: int = Average,
    compression: Compressor = NoneCompressor,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    name: str = "DistributedOptimizer",
) -> Any:
    """Return an optax transformation that all-reduces the gradients, and then applies `transformation`.

    Its state is that of `transformation`. If you pass the parameters to `update`, it checks from time to time
    that all ranks have the same.

    - `op` is `Average`, `Sum` or `Adasum`. With `Adasum`, each rank applies `transformation` first, and the
      updates are combined.
    - `compression` is a value of `Compression`. Here `int8` does not carry its rounding errors to the next
      step.
    - `gradient_predivide_factor` divides the gradients before they are summed, and makes up for it
      afterwards.
    - `process_set` has the ranks that train together. Any other rank keeps its own gradients.
    - `name` names the collectives in errors and in the timeline.
    """
    optax = require("hvdcpp.jax.DistributedOptimizer", "optax", "0.2", "optax")
    if not all(callable(getattr(transformation, method, None)) for method in ("init", "update")):
        raise ValueError(
            f"DistributedOptimizer: {transformation!r} is no gradient transformation. Pass one of optax, "
            "such as optax.adam(1e-3)."
        )
    op = read_op(op)
    if op not in (Average, Sum, Adasum):
        raise ValueError("DistributedOptimizer: op must be hvd.Average, hvd.Sum or hvd.Adasum.")
    if not 0 < gradient_predivide_factor < math.inf or (gradient_predivide_factor != 1 and op != Average):
        raise ValueError(
            f"DistributedOptimizer: gradient_predivide_factor is {gradient_predivide_factor}. It must be "
            "positive and finite, and 1 unless op is hvd.Average."
        )
    # A plain transformation ignores extra arguments, as it does in `optax.chain`.
    is_plain = isinstance(transformation, optax.GradientTransformation)
    inner = optax.with_extra_args_support(transformation) if is_plain else transformation
    reduce = functools.partial(allreduce, op=op, name=name, process_set=process_set)
    reduce_gradients = functools.partial(
        reduce,
        compression=compression,
        prescale_factor=1 / gradient_predivide_factor,
        postscale_factor=gradient_predivide_factor,
    )
    number = next(number for number in itertools.count() if number not in _updates)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if is_initialized() and process_set.included() is False:
            return inner.update(updates, state, params, **extra_args)
        if params is not None:
            check_replicas(params, name, process_set, optimizer=number)
        if op == Adasum:
            own_updates, state = inner.update(updates, state, params, **extra_args)
            return reduce_gradients(own_updates), state
        return inner.update(reduce_gradients(updates), state, params, **_for_whole_batch(extra_args, reduce))

    _updates[number] = update
    return optax.GradientTransformationExtraArgs(transformation.init, update)
