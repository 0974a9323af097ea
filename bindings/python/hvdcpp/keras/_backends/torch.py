"""Keras 3 on torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

import hvdcpp.torch as adapter
from hvdcpp._core.replicas import compare_weights
from hvdcpp.keras._backends.dense import *  # noqa: F403
from hvdcpp.keras._backends.dense import DenseReducer, value_of

run = adapter.elastic.run
untransformed = torch.compiler.disable


class Reducer(DenseReducer):
    @torch.no_grad()
    def allreduce(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        # Control flow may leave a weight without a gradient on some ranks only. These then add zeros.
        own = torch.tensor([gradient is not None for gradient in gradients], dtype=torch.uint8, device="cpu")
        name = f"{self.name}.has_gradient"
        is_used = adapter.allreduce_(own, name=name, op=adapter.Max, process_set=self.process_set).tolist()
        sent = [
            torch.zeros_like(weight) if gradient is None else as_tensor(gradient).to(weight.device)
            for gradient, weight, used in zip(gradients, weights, is_used)
            if used
        ]
        reduced = iter(adapter.grouped_allreduce(sent, **self.arguments) if sent else ())
        return [next(reduced) if used else None for used in is_used]

    def compare(self, weights: list[Any], labels: list[str]) -> None:
        capsules = [to_dlpack(weight.detach().contiguous()) for weight in weights]
        compare_weights(self.name, capsules, labels, self.process_set)


def as_tensor(value: Any) -> Any:
    return torch.as_tensor(value_of(value)).detach().to_dense()


@torch.no_grad()
def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    for index, variable in enumerate(variables):
        adapter.broadcast_(variable.value, root_rank, f"broadcast_variables.{index}")
