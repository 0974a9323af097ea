"""Allgather and reducescatter, which join and split tensors along their first dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._native import ALLGATHER, REDUCESCATTER
from hvdcpp.torch._collectives.allreduce import grouped_allreduce
from hvdcpp.torch._collectives.autograd import differentiable
from hvdcpp.torch._collectives.compression import Compression, Compressor, compressed
from hvdcpp.torch._collectives.direct import export_if_plain, perform
from hvdcpp.torch._collectives.requests import ASYNC, SINGLE, WAIT, Average, Sum, adopt, resolved, submit


def _submit(
    form: int,
    kind: int,
    tensors: Iterable[Tensor],
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Any:
    inputs = [resolved(tensor) for tensor in tensors]

    def finish(capsules: list[Any]) -> Tensor | list[Tensor]:
        results = [adopt(capsule, tensor.dtype) for capsule, tensor in zip(capsules, inputs)]
        return results[0] if form & SINGLE else results

    return submit(form, finish, kind, inputs, None, name, process_set, op, prescale, postscale)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Join the ranks' tensors along dimension 0, in which they may differ.

    The gradient is this rank's rows of the ranks' average.
    """
    if capsule := export_if_plain(tensor, name):
        return adopt(perform(ALLGATHER, capsule, name, process_set)[0], tensor.dtype)
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `allgather` and return a handle for `synchronize`."""
    handle: int = _submit(ASYNC | SINGLE, ALLGATHER, [tensor], name, process_set)
    return handle


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """`allgather` of several tensors as one operation."""
    own_rows: list[int] = []

    def forward(inputs: Sequence[Tensor]) -> Any:
        results = _submit(WAIT, ALLGATHER, inputs, name, process_set)
        own_rows.extend(tensor.shape[0] for tensor in inputs)
        return results

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        rows = allgather(torch.tensor([own_rows], device="cpu"), process_set=process_set)
        starts = rows[: process_set.rank()].sum(dim=0).tolist()
        averages = grouped_allreduce(gradients, process_set=process_set)
        return [average.narrow(0, start, count) for average, start, count in zip(averages, starts, own_rows)]

    return differentiable(forward, backward, list(tensors))


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `grouped_allgather` and return one handle."""
    handle: int = _submit(ASYNC, ALLGATHER, tensors, name, process_set)
    return handle


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return this rank's rows of the Average or Sum. Where they do not divide, the first ranks get one more.

    The gradient is the allgather of the ranks' gradients times both factors, and times the size for Sum.
    """
    if compression is Compression.none and (capsule := export_if_plain(tensor, name, op)):
        results = perform(REDUCESCATTER, capsule, name, process_set, op, prescale_factor, postscale_factor)
        return adopt(results[0], tensor.dtype)
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `reducescatter` and return a handle for `synchronize`."""
    handle: int = _submit(
        ASYNC | SINGLE, REDUCESCATTER, [tensor], name, process_set, op, prescale_factor, postscale_factor
    )
    return handle


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors as one operation."""

    def forward(inputs: Sequence[Tensor]) -> Any:
        return _submit(WAIT, REDUCESCATTER, inputs, name, process_set, op, prescale_factor, postscale_factor)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        return grouped_allgather([gradient * factor for gradient in gradients], process_set=process_set)

    return compressed(compression, tensors, lambda inputs: differentiable(forward, backward, inputs))


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `grouped_reducescatter` and return one handle."""
    handle: int = _submit(
        ASYNC, REDUCESCATTER, tensors, name, process_set, op, prescale_factor, postscale_factor
    )
    return handle
