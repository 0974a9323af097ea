"""All-reduce of a sparse COO tensor, which travels as indices and values."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hvdcpp._core.call_sites import line_of_caller
from hvdcpp._native import ALLGATHER, HorovodInternalError
from hvdcpp.torch._distributed.communicator import Communicator
from hvdcpp.torch._distributed.errors import InvalidCallError, at_line
from hvdcpp.torch._distributed.reductions import AVERAGE, SUM, read_reduction


def allreduce_sparse(communicator: Communicator, tensor: Tensor, options: Any) -> Any:
    """Leaves the coalesced sum in `tensor`. Even an asynchronous call waits for the numbers of entries."""
    op, (own,) = read_reduction(options.reduceOp, [tensor])
    if op != SUM and not (op == AVERAGE and (own.is_floating_point() or own.is_complex())):
        raise InvalidCallError(
            f"all_reduce cannot apply {options.reduceOp.op} to a sparse tensor of {tensor.dtype}. Use SUM, "
            "or call to_dense() first."
        )
    own = own.detach().coalesce()
    counts = _gather_counts(communicator, own, options)
    indices = own.indices().new_empty(sum(counts), own.sparse_dim())
    values = own.values().new_empty(sum(counts), *own.values().shape[1:])

    def add_up() -> None:
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False).coalesce()
        # Another thread than the caller's may run this, in other modes.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total / communicator.size if op == AVERAGE else total)
        if tensor.is_cuda:  # The waiting thread may be on another stream.
            torch.cuda.current_stream(tensor.device).synchronize()

    inputs, outputs = [own.indices().t(), own.values()], [*indices.split(counts), *values.split(counts)]
    return communicator.collective(ALLGATHER, inputs, outputs, options, results=[tensor], finish=add_up)


def _gather_counts(communicator: Communicator, own: Tensor, options: Any) -> list[int]:
    """How many entries each member has. It also compares the shapes, so no index will be out of range."""
    header = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape], device="cpu")
    headers = header.new_empty(communicator.size, len(header))
    blocking = SimpleNamespace(asyncOp=False, timeout=options.timeout)
    communicator.collective(ALLGATHER, [header], [headers], blocking)
    rows = headers.tolist()
    if any(row[1:] != rows[0][1:] for row in rows):
        shapes = (f"  rank {rank}: {row[2:]}, {row[1]} sparse" for rank, row in enumerate(rows))
        text = "\n".join(["all_reduce: ranks disagree on the dimensions of a sparse tensor.", *shapes])
        raise at_line(HorovodInternalError(text), communicator.global_rank, line_of_caller())
    return [row[0] for row in rows]
