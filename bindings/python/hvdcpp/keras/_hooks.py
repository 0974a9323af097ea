"""Puts the reduction into an optimizer's methods.

The optimizer becomes an instance of a subclass that overrides them. A LossScaleOptimizer skips the update
when a gradient is not finite, so the reduction must come before its check, or a rank that overflows alone
would leave the others waiting. `compile()` may make one at any time, so the methods of that class itself
are hooked. They do nothing new unless the inner optimizer is distributed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from hvdcpp.keras import _variables
from hvdcpp.keras._distribution import Distribution, distribution_of
from hvdcpp.keras._framework import backend_of, is_tf_keras
from hvdcpp.keras._options import Options

# A hook takes the distribution, the optimizer, the plain method and that method's arguments.
_Method = Callable[..., Any]

# Hooked methods call each other, and only the outermost acts.
_is_in_hook = ContextVar("is_in_hook", default=False)
_are_sums_hidden = ContextVar("are_sums_hidden", default=False)


@contextlib.contextmanager
def _raised(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _check_counts(gradients: list[Any], variables: list[Any]) -> None:
    if len(gradients) != len(variables):
        raise ValueError(
            f"the optimizer got {len(gradients)} gradients for {len(variables)} variables. Pass one for "
            "each, and pass the variables too unless the optimizer is built."
        )


def _apply(
    distribution: Distribution, optimizer: Any, plain: _Method, grads: Any, trainable_variables: Any = None
) -> Any:
    if not (gradients := list(grads)):
        return plain(gradients, trainable_variables)
    known = _variables.unscaled(optimizer)._trainable_variables
    variables = list(known if trainable_variables is None else trainable_variables)
    _check_counts(gradients, variables)
    return distribution.apply(optimizer, gradients, variables, lambda reduced: plain(reduced, variables))


def _stateless_apply(
    distribution: Distribution,
    optimizer: Any,
    plain: _Method,
    optimizer_variables: Any,
    grads: Any,
    trainable_variables: Any,
) -> Any:
    weights, values, gradients = list(trainable_variables), list(optimizer_variables), list(grads)
    known = _variables.unscaled(optimizer)._trainable_variables
    fits = optimizer.built and len(values) == len(optimizer.variables) and len(weights) == len(known)
    if not (fits and distribution.backend.PASSES_STATE):
        return plain(values, gradients, weights)  # It raises, and says why.
    _check_counts(gradients, weights)
    return distribution.stateless_apply(
        optimizer, (weights, values), gradients, lambda values, reduced: plain(values, reduced, weights)
    )


def _without_sums(distribution: Distribution, optimizer: Any, plain: _Method, store: Any) -> Any:
    """A file holds only the variables that the plain optimizer has."""
    with _raised(_are_sums_hidden):
        return plain(store)


def _apply_gradients(
    distribution: Distribution, optimizer: Any, plain: _Method, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    gradients, variables = _unzipped(grads_and_vars)
    if not gradients:
        return plain([], *args, **kwargs)
    result = distribution.apply(
        optimizer, gradients, variables, lambda reduced: plain(list(zip(reduced, variables)), *args, **kwargs)
    )
    return optimizer.iterations if distribution.accumulator else result


def _compute_gradients(
    distribution: Distribution, optimizer: Any, plain: _Method, *args: Any, **kwargs: Any
) -> list[tuple[Any, Any]]:
    gradients, variables = _unzipped(plain(*args, **kwargs))
    return list(zip(distribution.reduce_early(gradients, variables), variables))


def _get_gradients(distribution: Distribution, optimizer: Any, plain: _Method, loss: Any, params: Any) -> Any:
    return distribution.reduce_early(
        list(plain(loss, params)), sys.modules["tensorflow"].nest.flatten(params)
    )


def _unzipped(grads_and_vars: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    pairs = list(grads_and_vars)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


_KERAS_3_HOOKS: dict[str, _Method] = {
    "apply": _apply,
    "stateless_apply": _stateless_apply,
    "save_own_variables": _without_sums,
    "load_own_variables": _without_sums,
}
_TF_KERAS_HOOKS: dict[str, _Method] = {
    "apply_gradients": _apply_gradients,
    "compute_gradients": _compute_gradients,
    "_compute_gradients": _compute_gradients,
    "get_gradients": _get_gradients,
}


def _hooked(method: _Method, hook: _Method, backend: Any) -> _Method:
    @functools.wraps(method)
    def hooked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_in_hook.get():
            return method(optimizer, *args, **kwargs)
        if (distribution := distribution_of(optimizer)) is None:
            if any(map(distribution_of, getattr(_variables.unscaled(optimizer), "optimizers", ()))):
                raise ValueError("With loss scaling, wrap the MultiOptimizer, and not the optimizers in it.")
            return method(optimizer, *args, **kwargs)
        with _raised(_is_in_hook):
            return hook(distribution, optimizer, functools.partial(method, optimizer), *args, **kwargs)

    untransformed: _Method = backend.untransformed(hooked)
    return untransformed


def _hooked_methods(plain: type, hooks: dict[str, _Method], backend: Any) -> dict[str, _Method]:
    return {
        name: _hooked(getattr(plain, name), hooks[name], backend) for name in hooks if hasattr(plain, name)
    }


@functools.cache
def _hook_loss_scaling(is_for_tf_keras: bool, backend: Any) -> None:
    if is_for_tf_keras:
        classes = sys.modules["tf_keras"].mixed_precision.LossScaleOptimizer.__subclasses__()
        # Their `compute_gradients` call the inner optimizer's.
        hooks = {"apply_gradients": _TF_KERAS_HOOKS["apply_gradients"]}
    else:
        classes, hooks = [sys.modules["keras"].optimizers.LossScaleOptimizer], _KERAS_3_HOOKS
    for scaler in classes:
        for name, method in _hooked_methods(scaler, hooks, backend).items():
            setattr(scaler, name, method)


class _CallableList(list[Any]):
    """`variables` used to be a method, and Horovod's scripts call it."""

    def __call__(self) -> _CallableList:
        return self


def _attributes_of_all(plain: Any) -> dict[str, Any]:
    """What an optimizer gains, and a LossScaleOptimizer too if it was passed to `DistributedOptimizer`."""

    def current(optimizer: Any) -> Distribution:
        distribution: Distribution = type(_variables.unscaled(optimizer))._distribution
        return distribution

    def register_local_var(self: Any, var: Any) -> None:
        """Keep the gradient of `var` on this rank."""
        current(self).register_local(var)

    def from_config(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return distribute(plain.from_config(*args, **kwargs), cls._options)

    def reduce_ex(self: Any, protocol: int) -> Any:
        rebuild, arguments, *rest = plain.__reduce_ex__(self, protocol)
        return rebuild, tuple(plain if argument is type(self) else argument for argument in arguments), *rest

    def variables(self: Any) -> _CallableList:
        listed = super(type(self), self).variables
        shows_sums = current(self).backend.PASSES_STATE and not _are_sums_hidden.get()
        sums = current(self).sums if shows_sums and _variables.unscaled(self) is self else []
        return _CallableList([*(listed() if callable(listed) else listed), *sums])

    return {
        # Keras saves an object under the name of its `__class__`, and plain Keras must find that class.
        "__class__": property(lambda self: plain),
        "__module__": plain.__module__,
        "__reduce_ex__": reduce_ex,
        "_agg_helper": property(lambda self: current(self).accumulator),  # Horovod's name.
        "from_config": classmethod(from_config),
        "register_local_var": register_local_var,
        "variables": property(variables),
    }


def _overrides(optimizer: Any, plain: Any) -> dict[str, Any]:
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        plain.build(self, *args, **kwargs)
        _create_sums(self)

    def compute_gradients(
        self: Any, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Any:
        if grad_loss is not None:
            raise ValueError("grad_loss needs one of the optimizers in tf_keras.optimizers.legacy.")
        return self.compute_gradients(loss, var_list, tape)

    backend = backend_of(optimizer)
    if is_tf_keras(optimizer):
        # Horovod gives the legacy optimizers' method to the new ones too.
        return {"_compute_gradients": compute_gradients, **_hooked_methods(plain, _TF_KERAS_HOOKS, backend)}
    return {"build": build, **_hooked_methods(plain, _KERAS_3_HOOKS, backend)}


def _create_sums(optimizer: Any) -> None:
    """`stateless_apply` takes them among the optimizer's variables, so they must be there beforehand."""
    distribution = type(optimizer)._distribution
    if distribution.accumulator and distribution.backend.PASSES_STATE:
        distribution.accumulator.sums_for(optimizer._trainable_variables)


def _subclass(optimizer: Any, is_inner: bool) -> Any:
    """Gives `optimizer` a class of its own, unless it has one, and returns that."""
    plain: Any = optimizer.__class__
    metaclass: Any = type(plain)
    if type(optimizer) is plain:
        attributes = {**_attributes_of_all(plain), **(_overrides(optimizer, plain) if is_inner else {})}
        object.__setattr__(optimizer, "__class__", metaclass(plain.__name__, (plain,), attributes))
    return type(optimizer)


def distribute(optimizer: Any, options: Options) -> Any:
    """Changes `optimizer` in place, and returns it. Of an earlier call, only the local variables stay."""
    inner = _variables.unscaled(optimizer)
    earlier, distribution = distribution_of(inner), Distribution(inner, options)
    distribution.local_variables += earlier.local_variables if earlier else []
    _hook_loss_scaling(is_tf_keras(inner), distribution.backend)
    _subclass(inner, is_inner=True)._distribution = distribution
    type(inner)._options = _subclass(optimizer, is_inner=False)._options = options
    _create_sums(inner)
    return optimizer
