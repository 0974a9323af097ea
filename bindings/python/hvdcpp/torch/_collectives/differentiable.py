"""The blocking collectives that return new tensors, with their gradients.

The function for one tensor skips the wrappers for autograd and compression if it needs neither, since they
would cost more than a small collective does. With `out` there is no gradient, as in torch's own functions.
Under torch.compile and torch.func, each call goes to `traced` before it touches a tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hvdcpp._core import Average, ProcessSet, Sum, global_process_set, rank
from hvdcpp._core.compression import is_int8
from hvdcpp._core.ops import Op, op_from, read_op
from hvdcpp._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, INT8, REDUCESCATTER, SINGLE, WAIT
from hvdcpp.torch._collectives.autograd import (
    Splits,
    Value,
    compressed_tensors,
    differentiable,
    padded,
    refuse_gradient,
    tensors_only,
)
from hvdcpp.torch._collectives.tensors import collectives, submit
from hvdcpp.torch._compile import traced
from hvdcpp.torch._compile._compat import is_transforming
from hvdcpp.torch.compression import Compression, Compressor, NoneCompressor


def _allreduce_with_gradient(
    compression: Compressor,
    tensors: Iterable[Any],
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
) -> list[Any]:
    form, compression = (WAIT | INT8, NoneCompressor) if is_int8(compression) else (WAIT, compression)

    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit(form, ALLREDUCE, inputs, name, process_set, op, prescale, postscale)

    def backward(gradients: Sequence[Tensor | None]) -> list[Any]:
        # The result for a number has no gradient.
        given = [gradient for gradient in gradients if gradient is not None]
        results = iter(
            grouped_allreduce(given, None, None, NoneCompressor, op, prescale, postscale, process_set)
        )
        return [None if gradient is None else next(results) for gradient in gradients]

    return compressed_tensors(compression, tensors, lambda inputs: differentiable(forward, backward, inputs))


def allreduce(
    tensor: Value,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Value:
    """Combine `tensor` over the ranks with `op`, by default `Average`, and return the result on every rank.

    Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`. A plain number
    gives a number, and the average of ints is a float. The call is differentiable.
    """
    if average is not None or type(op) is not Op:
        op = op_from(average, op, depth=1)
    is_traced = is_dynamo_compiling() or is_transforming()
    if is_traced or compression is not NoneCompressor or getattr(tensor, "requires_grad", False):
        outputs = None if out is None else [out]
        return grouped_allreduce(
            [tensor], None, name, compression, op, prescale_factor, postscale_factor, process_set, out=outputs
        )[0]
    result: Value = submit(
        WAIT | SINGLE, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor, out
    )
    return result


def grouped_allreduce(
    tensors: Iterable[Value],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Tensor] | None = None,
) -> list[Value]:
    """`allreduce` of several tensors as one operation. They may differ in dtype."""
    op = op_from(average, op, depth=1)
    if is_dynamo_compiling() or is_transforming():
        return traced.allreduce(
            tensors, name, compression, op, prescale_factor, postscale_factor, process_set, out
        )
    if out is not None:
        outputs: list[Any] = collectives.grouped_allreduce(
            refuse_gradient(tensors),
            None,
            name,
            tensors_only(compression),
            op,
            prescale_factor,
            postscale_factor,
            process_set,
            out=out,
        )
        return outputs
    return _allreduce_with_gradient(
        compression, tensors, name, process_set, op, prescale_factor, postscale_factor
    )


def _broadcast_with_gradient(tensor: Any, root: int, name: str | None, process_set: ProcessSet) -> Any:
    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit(WAIT, BROADCAST, inputs, name, process_set, root=root)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], process_set=process_set)
        return [average if rank() == root else torch.zeros_like(average)]

    return differentiable(forward, backward, [tensor])[0]


def broadcast(
    tensor: Value,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Value:
    """Return the `tensor` of `root_rank` on every rank. It may be a plain number.

    The gradient is the average of the ranks' gradients on the root, and zeros elsewhere.
    """
    if is_dynamo_compiling() or is_transforming():
        return cast(Value, traced.broadcast(tensor, root_rank, name, process_set, out))
    if out is not None:
        refuse_gradient([tensor])
    elif getattr(tensor, "requires_grad", False):
        copy: Value = _broadcast_with_gradient(tensor, root_rank, name, process_set)
        return copy
    result: Value = submit(WAIT | SINGLE, BROADCAST, tensor, name, process_set, out=out, root=root_rank)
    return result


def allgather(
    tensor: Tensor | complex,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    gradient_op: int = Average,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Concatenate all ranks' tensors along dimension 0, and return the result on every rank.

    The tensors may differ in that dimension. A number or a 0-d tensor counts as one row.

    In the backward pass, the ranks' gradients are combined with `gradient_op`, and each rank gets its own
    rows. The default is Horovod's rule. A loss over the gathered rows, such as a contrastive loss, needs
    `gradient_op=Sum` to train as one process does.
    """
    if is_dynamo_compiling() or is_transforming():
        return grouped_allgather(
            [tensor], name, process_set, gradient_op, out=None if out is None else [out]
        )[0]
    if out is not None:
        refuse_gradient([tensor])
    elif getattr(tensor, "requires_grad", False):
        return grouped_allgather([tensor], name, process_set, gradient_op)[0]
    result: Tensor = submit(WAIT | SINGLE, ALLGATHER, tensor, name, process_set, out=out)
    return result


def grouped_allgather(
    tensors: Iterable[Tensor | complex],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    gradient_op: int = Average,
    *,
    out: Iterable[Tensor] | None = None,
) -> list[Tensor]:
    """`allgather` of several tensors as one operation."""
    gradient_op = read_op(gradient_op)
    if gradient_op not in (Average, Sum):
        raise ValueError(f"allgather: gradient_op is {gradient_op!r}. Use hvd.Average or hvd.Sum.")
    if is_dynamo_compiling() or is_transforming():
        return traced.allgather(tensors, name, process_set, gradient_op, out)
    if out is not None:
        return collectives.grouped_allgather(refuse_gradient(tensors), name, process_set, out=out)
    values: list[Any] = list(tensors)
    shapes = [value.shape if isinstance(value, Tensor) else None for value in values]

    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit(WAIT, ALLGATHER, inputs, name, process_set)

    def backward(gradients: Sequence[Tensor]) -> list[Any]:
        own_rows = [shape[0] if shape else 1 for shape in shapes]
        rows = allgather(torch.tensor([own_rows], device="cpu"), process_set=process_set)
        starts = rows[: process_set.rank()].sum(dim=0).tolist()
        reduced = grouped_allreduce(gradients, op=gradient_op, process_set=process_set)
        return [
            None if shape is None else whole.narrow(0, start, count).reshape(shape)
            for whole, start, count, shape in zip(reduced, starts, own_rows, shapes)
        ]

    return differentiable(forward, backward, values)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Combine `tensor` over the ranks with `Average` or `Sum`, and return this rank's rows of the result.

    If the rows do not divide evenly, the first ranks get one more. The gradient is the all-gather of the
    ranks' gradients, multiplied by both scale factors, and for `Sum` also by the number of ranks.
    """
    is_traced = is_dynamo_compiling() or is_transforming()
    if is_traced or compression is not NoneCompressor or getattr(tensor, "requires_grad", False):
        outputs = None if out is None else [out]
        return grouped_reducescatter(
            [tensor], name, compression, op, process_set, prescale_factor, postscale_factor, out=outputs
        )[0]
    op = read_op(op)
    result: Tensor = submit(
        WAIT | SINGLE, REDUCESCATTER, tensor, name, process_set, op, prescale_factor, postscale_factor, out
    )
    return result


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Iterable[Tensor] | None = None,
) -> list[Tensor]:
    """`reducescatter` of several tensors as one operation."""
    op = read_op(op)
    if is_dynamo_compiling() or is_transforming():
        return traced.reducescatter(
            tensors, name, compression, op, prescale_factor, postscale_factor, process_set, out
        )
    if out is not None:
        return collectives.grouped_reducescatter(
            refuse_gradient(tensors),
            name,
            compression,
            op,
            process_set,
            prescale_factor,
            postscale_factor,
            out=out,
        )

    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit(WAIT, REDUCESCATTER, inputs, name, process_set, op, prescale_factor, postscale_factor)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        return grouped_allgather([gradient * factor for gradient in gradients], process_set=process_set)

    return compressed_tensors(compression, tensors, lambda inputs: differentiable(forward, backward, inputs))


def _alltoall_with_gradient(
    tensor: Tensor, counts: list[int] | None, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, list[int]]:
    rows = tensor.shape[:1]
    received: list[int] = []

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        output, received[:] = submit(WAIT | SINGLE, ALLTOALL, inputs[0], name, process_set, splits=counts)
        return [output]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], received, process_set=process_set)
        return [padded(sent, rows[0])]

    return differentiable(forward, backward, [tensor])[0], received


@overload
def alltoall(
    tensor: Tensor,
    splits: None = None,
    name: str | None = None,
    process_set: ProcessSet = ...,
    *,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
def alltoall(
    tensor: Tensor,
    splits: Splits,
    name: str | None = None,
    process_set: ProcessSet = ...,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


def alltoall(
    tensor: Tensor,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Send each rank its own rows of `tensor`, and return the rows that arrive, in rank order.

    Member m of `process_set` gets `splits[m]` rows, or an equal part if there are no `splits`. With `splits`,
    it returns `(output, received_splits)`, where the second says how many rows came from each member. The
    call is differentiable.
    """
    if is_dynamo_compiling() or is_transforming():
        return traced.alltoall(tensor, splits, name, process_set, out)
    counts = None if splits is None else collectives.splits_to_list(splits)
    if out is not None:
        refuse_gradient([tensor])
    if out is None and getattr(tensor, "requires_grad", False):
        output, received = _alltoall_with_gradient(tensor, counts, name, process_set)
    else:
        output, received = submit(WAIT | SINGLE, ALLTOALL, tensor, name, process_set, out=out, splits=counts)
    return output if splits is None else (output, collectives.splits_from_list(received, splits))
