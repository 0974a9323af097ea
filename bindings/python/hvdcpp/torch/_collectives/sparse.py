"""All-reduce of sparse tensors, which travel as indices and values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hvdcpp._core import Average, ProcessSet, Sum, global_process_set, synchronize
from hvdcpp._core.handles import with_finish
from hvdcpp._native import ALLGATHER, ASYNC
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives.tensors import submit


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the Average or Sum of a sparse COO tensor.

    Returns a function, not a handle. It waits and gives all members' entries, uncoalesced.
    """
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise ValueError(
            "sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async for a dense one."
        )
    if op not in (Average, Sum):
        raise ValueError(f"sparse_allreduce_async: op is {op!r}. Use Average or Sum.")
    shape, dtype, members = tensor.shape, tensor.dtype, len(process_set.ranks)

    def finish(gathered: list[Tensor]) -> Tensor:
        indices, values, _ = gathered
        if op == Average:
            is_whole = not (dtype.is_floating_point or dtype.is_complex)
            values.div_(members, rounding_mode="trunc" if is_whole else None)
        return torch.sparse_coo_tensor(indices.t().contiguous(), values, shape, check_invariants=False)

    values = _compat.sparse_values(tensor)
    # The third tensor is empty. It makes the runtime compare the ranks' shapes, so no index is out of range.
    parts = [_compat.sparse_indices(tensor).t(), values, values.new_empty((0, *shape))]
    handle = with_finish(submit(ASYNC, ALLGATHER, parts, name, process_set, tolerates_join=True), finish)
    return functools.cache(lambda: synchronize(handle))
