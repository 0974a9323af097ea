"""All-reduce in its blocking, asynchronous, in-place and grouped forms.

Ranks match calls by `name`; unnamed calls match by their order within the process set. Leave the tensors of
an asynchronous call alone until `synchronize` returns.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._native import ALLREDUCE
from hvdcpp.torch._collectives.autograd import differentiable
from hvdcpp.torch._collectives.compression import Compression, Compressor, compressed
from hvdcpp.torch._collectives.direct import export_if_plain, overwrite, start_allreduce_
from hvdcpp.torch._collectives.requests import ASYNC, IN_PLACE, SINGLE, WAIT, Average, Sum, submit_overwriting


def _op_from(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("allreduce: op supersedes average. Pass only op.")
    warnings.warn(
        "average= is deprecated; use op=hvd.Average or op=hvd.Sum", DeprecationWarning, stacklevel=3
    )
    return Average if average else Sum


def _differentiable_allreduce(
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
) -> list[Tensor]:
    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit_overwriting(WAIT, ALLREDUCE, inputs, name, process_set, op, prescale, postscale)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return _differentiable_allreduce(gradients, None, process_set, op, prescale, postscale)

    return differentiable(forward, backward, tensors)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return the reduction of `tensor` over the ranks; by default the average. Differentiable.

    Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`.
    """
    op = _op_from(average, op)
    if compression is Compression.none and (capsule := export_if_plain(tensor, name, op)):
        return overwrite(
            ALLREDUCE, tensor, capsule, False, name, process_set, op, prescale_factor, postscale_factor, 0
        )
    return compressed(
        compression,
        [tensor],
        lambda inputs: _differentiable_allreduce(
            inputs, name, process_set, op, prescale_factor, postscale_factor
        ),
    )[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Overwrite `tensor` with its reduction over the ranks, and return it."""
    op = _op_from(average, op)
    if capsule := export_if_plain(tensor, name, op, False):
        return overwrite(
            ALLREDUCE, tensor, capsule, True, name, process_set, op, prescale_factor, postscale_factor, 0
        )
    result: Tensor = submit_overwriting(
        WAIT | IN_PLACE | SINGLE,
        ALLREDUCE,
        [tensor],
        name,
        process_set,
        op,
        prescale_factor,
        postscale_factor,
    )
    return result


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce` and return a handle for `synchronize`."""
    op = _op_from(average, op)
    handle: int = submit_overwriting(
        ASYNC | SINGLE, ALLREDUCE, [tensor], name, process_set, op, prescale_factor, postscale_factor
    )
    return handle


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce_` and return a handle for `synchronize`."""
    op = _op_from(average, op)
    if capsule := export_if_plain(tensor, name, op, False):
        return start_allreduce_(tensor, capsule, name, process_set, op, prescale_factor, postscale_factor)
    handle: int = submit_overwriting(
        ASYNC | IN_PLACE | SINGLE,
        ALLREDUCE,
        [tensor],
        name,
        process_set,
        op,
        prescale_factor,
        postscale_factor,
    )
    return handle


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors as one operation. They may differ in dtype."""
    op = _op_from(average, op)
    return compressed(
        compression,
        tensors,
        lambda inputs: _differentiable_allreduce(
            inputs, name, process_set, op, prescale_factor, postscale_factor
        ),
    )


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce_` of several tensors as one operation."""
    op = _op_from(average, op)
    result: list[Tensor] = submit_overwriting(
        WAIT | IN_PLACE, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
    )
    return result


def grouped_allreduce_async(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce` and return one handle."""
    op = _op_from(average, op)
    handle: int = submit_overwriting(
        ASYNC, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
    )
    return handle


def grouped_allreduce_async_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce_` and return one handle."""
    op = _op_from(average, op)
    handle: int = submit_overwriting(
        ASYNC | IN_PLACE, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
    )
    return handle
