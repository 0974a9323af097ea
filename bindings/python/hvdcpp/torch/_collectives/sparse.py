"""All-reduce of sparse tensors, which travel as indices and values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hvdcpp._core import Average, ProcessSet, Sum, global_process_set, synchronize
from hvdcpp._core.handles import with_finish
from hvdcpp._core.ops import read_op
from hvdcpp._native import ALLGATHER, ASYNC, TOLERATES_JOIN
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives.tensors import submit


def _average_of_integers(
    indices: Tensor, values: Tensor, shape: torch.Size, members: int
) -> tuple[Tensor, Tensor]:
    """Exact, and cut toward zero. Quotients and remainders are summed apart, so that no sum overflows."""
    wide = values.long()
    quotients, remainders = (
        torch.sparse_coo_tensor(indices, part, shape, check_invariants=False).coalesce()
        for part in (wide // members, wide % members)
    )
    floor = quotients.values() + remainders.values() // members
    is_below = (floor < 0) & (remainders.values() % members != 0)
    return quotients.indices(), (floor + is_below).to(values.dtype)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start to all-reduce a sparse COO tensor with `Average` or `Sum`.

    It returns a function, not a handle. That function waits, and returns a sparse tensor with all ranks'
    entries. The result is not coalesced, except in an `Average` of integers.
    """
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise ValueError(
            "sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async for a dense one."
        )
    op = read_op(op)
    if op not in (Average, Sum):
        raise ValueError(f"sparse_allreduce_async: op is {op!r}. Use Average or Sum.")
    shape, dtype, members = tensor.shape, tensor.dtype, len(process_set.ranks)

    def finish(gathered: list[Tensor]) -> Tensor:
        indices, values, _ = gathered
        indices = indices.t().contiguous()
        if op == Average and (dtype.is_floating_point or dtype.is_complex):
            values.div_(members)
        elif op == Average:
            indices, values = _average_of_integers(indices, values, shape, members)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)

    values = _compat.sparse_values(tensor)
    # The third tensor is empty. It makes the runtime compare the ranks' shapes, so no index is out of range.
    parts = [_compat.sparse_indices(tensor).t(), values, values.new_empty((0, *shape))]
    handle = with_finish(submit(ASYNC | TOLERATES_JOIN, ALLGATHER, parts, name, process_set), finish)
    return functools.cache(lambda: synchronize(handle))
