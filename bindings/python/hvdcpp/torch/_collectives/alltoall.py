"""All-to-all."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Union, overload

import torch
from torch import Tensor

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._native import ALLTOALL
from hvdcpp.torch._collectives.autograd import differentiable
from hvdcpp.torch._collectives.direct import export_if_plain, perform
from hvdcpp.torch._collectives.requests import ASYNC, WAIT, adopt, resolved, submit

Splits = Union[Sequence[int], Tensor]


def _as_counts(splits: Splits) -> list[int]:
    if isinstance(splits, Tensor):
        if splits.dtype != torch.int32 or splits.dim() != 1:
            raise ValueError(
                f"alltoall: splits must be a list or a 1-D int32 tensor, not {splits.dim()}-D {splits.dtype}."
            )
        return splits.tolist()
    try:
        return [operator.index(count) for count in splits]
    except TypeError:
        raise ValueError(f"alltoall: splits must hold whole numbers of rows, but it is {splits!r}.") from None


def _like_splits(counts: list[int], splits: Splits | None) -> Tensor:
    return torch.tensor(
        counts, dtype=torch.int32, device=splits.device if isinstance(splits, Tensor) else "cpu"
    )


def _submit(
    form: int, tensor: Tensor, splits: Splits | None, name: str | None, process_set: ProcessSet
) -> Any:
    def finish(results: list[Any]) -> tuple[Tensor, Tensor]:
        capsule, received_splits = results
        return adopt(capsule, tensor.dtype), _like_splits(received_splits, splits)

    counts = None if splits is None else _as_counts(splits)
    return submit(form, finish, ALLTOALL, [resolved(tensor)], None, name, process_set, splits=counts)


@overload
def alltoall(
    tensor: Tensor, splits: None = None, name: str | None = None, process_set: ProcessSet = ...
) -> Tensor: ...


@overload
def alltoall(
    tensor: Tensor, splits: Splits, name: str | None = None, process_set: ProcessSet = ...
) -> tuple[Tensor, Tensor]: ...


def alltoall(
    tensor: Tensor,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Send `splits[m]` rows to member m, or equal parts, and join what arrives. Differentiable.

    With `splits`, it also returns how many rows came from each member.
    """
    if capsule := export_if_plain(tensor, name):
        counts = None if splits is None else _as_counts(splits)
        result, received = perform(ALLTOALL, capsule, name, process_set, splits=counts)
        output = adopt(result, tensor.dtype)
        return output if splits is None else (output, _like_splits(received, splits))
    received_splits: Tensor
    rows = 0

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        nonlocal received_splits, rows
        output, received_splits = _submit(WAIT, inputs[0], splits, name, process_set)
        rows = inputs[0].shape[0]
        return [output]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], received_splits, process_set=process_set)
        unsent = sent.new_zeros((rows - sent.shape[0], *sent.shape[1:]))
        return [torch.cat([sent, unsent]) if len(unsent) else sent]

    (output,) = differentiable(forward, backward, [tensor])
    return output if splits is None else (output, received_splits)


def alltoall_async(
    tensor: Tensor,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `alltoall`. `synchronize` gives the output and the received splits, with or without `splits`."""
    handle: int = _submit(ASYNC, tensor, splits, name, process_set)
    return handle
