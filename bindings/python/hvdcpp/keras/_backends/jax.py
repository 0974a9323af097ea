"""Keras 3 on JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

import hvdcpp.jax as adapter
from hvdcpp.jax._replicas import check_replicas
from hvdcpp.keras._backends.dense import *  # noqa: F403
from hvdcpp.keras._backends.dense import DenseReducer, value_of

run = adapter.elastic.run


class Reducer(DenseReducer):
    def allreduce(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        return list(adapter.allreduce(gradients, **self.arguments))

    def compare(self, weights: list[Any], labels: list[str]) -> None:
        check_replicas(weights, self.name, self.process_set, labels)


def as_tensor(value: Any) -> Any:
    return jnp.asarray(value_of(value))


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    values = adapter.broadcast([variable.value for variable in variables], root_rank, "broadcast_variables")
    for variable, value in zip(variables, values):
        variable.assign(value)


def untransformed(function: Any) -> Any:
    return function
