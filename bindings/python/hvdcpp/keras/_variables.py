"""Reaches the variables of models and optimizers alike in Keras 3, tf_keras and its legacy optimizers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from hvdcpp.keras._framework import has_base, is_tf_keras


def is_optimizer(value: Any) -> bool:
    return has_base(value, "BaseOptimizer", "_BaseOptimizer", "OptimizerV2")


def is_legacy(optimizer: Any) -> bool:
    return has_base(optimizer, "OptimizerV2")


def unscaled(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else `optimizer` itself."""
    is_scaled = has_base(optimizer, "LossScaleOptimizer", "BaseLossScaleOptimizer")
    return optimizer.inner_optimizer if is_scaled else optimizer


def key_of(variable: Any) -> object:
    """The same for a Keras 3 variable and the TensorFlow variable inside it."""
    held = variable if hasattr(variable, "_unique_id") else getattr(variable, "_value", None)
    return getattr(held, "_unique_id", id(variable))


def without(variables: Iterable[Any], excluded: Iterable[Any]) -> list[Any]:
    keys = set(map(key_of, excluded))
    return [variable for variable in variables if key_of(variable) not in keys]


def only_variables(values: Iterable[Any]) -> list[Any]:
    """Among a model's weights, tf_keras lists the tables of layers such as TextVectorization too."""
    return [value for value in values if hasattr(value, "assign")]


def optimizers_of(model: Any) -> list[Any]:
    """The one from `compile()`, and then any others among the model's attributes, as in a GAN."""
    others = [value for _, value in sorted(vars(model).items()) if is_optimizer(value)]
    return [model.optimizer, *(other for other in others if other is not model.optimizer)]


def slots_of(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """The variables that `optimizer` keeps for these weights, such as their momentums."""
    inner, slots = unscaled(optimizer), []
    if is_legacy(inner):
        for weight in weights:
            with contextlib.suppress(KeyError):  # It has not updated this weight.
                slots += [inner.get_slot(weight, name) for name in inner.get_slot_names()]
        return slots
    for part in getattr(inner, "optimizers", ()):  # Of a MultiOptimizer.
        slots += slots_of(part, weights)
    # Keras has no call for this, but its optimizers keep each kind of slot in a list, in the weights' order.
    places = getattr(inner, "_index_dict" if is_tf_keras(inner) else "_trainable_variables_indices", {})
    chosen = [places[key] for weight in weights if places and (key := inner._var_key(weight)) in places]
    for name, held in vars(inner).items() if chosen else ():
        is_per_weight = isinstance(held, list) and len(held) == len(places)
        if is_per_weight and name not in ("_variables", "_trainable_variables"):
            slots += only_variables(held[place] for place in chosen)
    return slots


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates the variables that `optimizer` would create in its first step."""
    if not is_tf_keras(optimizer):
        if not optimizer.built:
            optimizer.build(list(variables))
            optimizer.built = True
        return
    with sys.modules["tensorflow"].init_scope():
        if is_legacy(optimizer):
            optimizer._create_all_weights(variables)
        else:
            optimizer.build(variables)


def step_counter(optimizer: Any) -> Any:
    """In later versions of Keras 3, `iterations` is computed from this variable."""
    inner = unscaled(optimizer)
    return inner._iterations if "_iterations" in vars(inner) and not is_legacy(inner) else inner.iterations


def optimizer_variables(optimizer: Any) -> list[Any]:
    """With the learning rate and the loss scale, which tf_keras leaves out of `variables`."""
    if not is_tf_keras(optimizer):
        return list(optimizer.variables)
    inner = unscaled(optimizer)
    others = [step_counter(inner), inner.learning_rate if hasattr(inner, "learning_rate") else None]
    if inner is not optimizer and optimizer.dynamic:
        others += [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]
    others = only_variables(others)
    return [*others, *without(inner.variables(), others)]


def refresh(model: Any) -> None:
    """On JAX, `fit` keeps the values apart from the variables, until it is asked to put them back."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def read(owner: Any, variables: Sequence[Any]) -> list[Any]:
    """NumPy arrays that may share the variables' memory. `owner` is their model or optimizer."""
    if is_tf_keras(owner):
        return list(sys.modules["tf_keras"].backend.batch_get_value(variables))
    return [variable.numpy() for variable in variables]


def write(owner: Any, variables: Sequence[Any], values: Sequence[Any]) -> None:
    if is_tf_keras(owner):
        sys.modules["tf_keras"].backend.batch_set_value(list(zip(variables, values)))
    else:
        for variable, value in zip(variables, values):
            variable.assign(value)
