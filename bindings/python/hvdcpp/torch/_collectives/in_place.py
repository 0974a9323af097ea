"""The blocking collectives that overwrite their inputs."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._core.ops import Op, op_from
from hvdcpp._native import ALLREDUCE, BROADCAST, IN_PLACE, SINGLE, WAIT
from hvdcpp.torch._collectives.tensors import submit
from hvdcpp.torch._compile import traced
from hvdcpp.torch._compile._compat import is_transforming
from hvdcpp.torch.compression import NoneCompressor

_ONE_TENSOR = WAIT | IN_PLACE | SINGLE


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
    if average is not None or type(op) is not Op:
        op = op_from(average, op, depth=1)
    if is_dynamo_compiling() or is_transforming():
        return grouped_allreduce_([tensor], None, name, op, prescale_factor, postscale_factor, process_set)[0]
    result: Tensor = submit(
        _ONE_TENSOR, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor
    )
    return result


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
    op = op_from(average, op, depth=1)
    if is_dynamo_compiling() or is_transforming():
        return traced.allreduce(
            tensors, name, NoneCompressor, op, prescale_factor, postscale_factor, process_set, in_place=True
        )
    results: list[Tensor] = submit(
        WAIT | IN_PLACE, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
    )
    return results


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Overwrite `tensor` with the root's, and return it."""
    result: Tensor = (
        traced.broadcast(tensor, root_rank, name, process_set, in_place=True)
        if is_dynamo_compiling() or is_transforming()
        else submit(_ONE_TENSOR, BROADCAST, tensor, name, process_set, root=root_rank)
    )
    return result


# A pickle names the module of a function, so that name must be the public one.
allreduce_.__module__ = grouped_allreduce_.__module__ = broadcast_.__module__ = "hvdcpp.torch"
