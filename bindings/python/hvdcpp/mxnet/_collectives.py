"""The collectives, with Horovod's signatures. Each returns when it is done, so `priority` has no effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import mxnet as mx
import numpy as np

import hvdcpp.numpy as host
from hvdcpp._core import Average, ProcessSet, global_process_set
from hvdcpp.mxnet._arrays import from_host, on_host, overwriting
from hvdcpp.mxnet._errors import mxnet_errors
from hvdcpp.numpy._arrays import Array

allgather_object = mxnet_errors()(host.allgather_object)
"""Return a list of every rank's object, in rank order. Its arguments are as in the other adapters."""
broadcast_object = mxnet_errors()(host.broadcast_object)
"""Return the root's Python object on every rank. Its arguments are as in the other adapters."""


def _group(tensors: Iterable[Any]) -> list[Any]:
    if isinstance(tensors, mx.nd.NDArray):
        raise ValueError(
            "a grouped call takes a list of arrays. Pass [array], or use the call without grouped_."
        )
    return list(tensors)


@mxnet_errors()
def _one(collective: Callable[..., Array], tensor: Any, *arguments: Any) -> Any:
    return from_host(collective(on_host(tensor), *arguments), tensor)


@mxnet_errors()
def _each(collective: Callable[..., list[Array]], tensors: Iterable[Any], *arguments: Any) -> list[Any]:
    tensors = _group(tensors)
    return list(map(from_host, collective([on_host(tensor) for tensor in tensors], *arguments), tensors))


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """Return the reduction of `tensor` over the ranks; by default the average."""
    return _one(
        host.allreduce,
        tensor,
        average,
        name,
        host.Compression.none,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """Overwrite `tensor` with its reduction over the ranks, and return it."""
    with mxnet_errors(), overwriting([tensor]) as (array,):
        host.allreduce_(array, average, name, op, prescale_factor, postscale_factor, process_set)
    return tensor


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """`allreduce` of several arrays as one operation."""
    return _each(
        host.grouped_allreduce,
        tensors,
        average,
        name,
        host.Compression.none,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_allreduce_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """`allreduce_` of several arrays as one operation."""
    with mxnet_errors(), overwriting(group := _group(tensors)) as arrays:
        host.grouped_allreduce_(arrays, average, name, op, prescale_factor, postscale_factor, process_set)
    return group


def allgather(
    tensor: Any, name: str | None = None, priority: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """Join the ranks' arrays along dimension 0, in which they may differ."""
    return _one(host.allgather, tensor, name, process_set)


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of several arrays as one operation."""
    return _each(host.grouped_allgather, tensors, name, process_set)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `tensor`. `root_rank` is a global rank, in a process set too."""
    return _one(host.broadcast, tensor, root_rank, name, process_set)


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrite `tensor` with the root's, and return it."""
    with mxnet_errors(), overwriting([tensor]) as (array,):
        host.broadcast_(array, root_rank, name, process_set)
    return tensor


@mxnet_errors()
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[m]` rows to member m, or equal parts, and join what arrives.

    With `splits`, it also returns how many rows came from each member.
    """
    if splits is None:
        return _one(host.alltoall, tensor, None, name, process_set)
    counts = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else splits
    output, received = host.alltoall(on_host(tensor), counts, name, process_set)
    return from_host(output, tensor), from_host(received.astype(np.int32), tensor)


def reducescatter(
    tensor: Any,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Return this rank's rows of the Average or Sum. The first ranks get any rows that are left over."""
    return _one(
        host.reducescatter,
        tensor,
        name,
        host.Compression.none,
        op,
        process_set,
        prescale_factor,
        postscale_factor,
    )


def grouped_reducescatter(
    tensors: Iterable[Any],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of several arrays as one operation."""
    return _each(
        host.grouped_reducescatter,
        tensors,
        name,
        host.Compression.none,
        op,
        process_set,
        prescale_factor,
        postscale_factor,
    )
