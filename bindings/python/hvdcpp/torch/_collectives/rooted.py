"""Gather and scatter, each of which is the gradient of the other, and reduce, which has none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from hvdcpp._core import Average, ProcessSet, global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import GATHER, SINGLE, WAIT
from hvdcpp.torch._collectives.autograd import (
    Splits,
    Value,
    differentiable,
    padded,
    refuse_gradient,
    tensors_only,
)
from hvdcpp.torch._collectives.tensors import collectives, submit
from hvdcpp.torch.compression import Compression, Compressor


def gather(
    tensor: Tensor | complex,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Like `allgather`, but only `root_rank` gets the result.

    The other ranks get a tensor with no rows, and ignore `out`. In the backward pass, each rank gets its own
    rows of the root's gradient, so every rank must run `backward()` through its result.
    """
    if out is not None:
        refuse_gradient([tensor])
    elif isinstance(tensor, Tensor) and tensor.requires_grad:
        return _gather_with_gradient(tensor, root_rank, name, process_set)
    result: Tensor = submit(WAIT | SINGLE, GATHER, tensor, name, process_set, out=out, root=root_rank)
    return result


def _gather_with_gradient(tensor: Tensor, root: int, name: str | None, process_set: ProcessSet) -> Tensor:
    shape = tensor.shape

    def forward(inputs: Sequence[Tensor]) -> Any:
        return submit(WAIT, GATHER, inputs, name, process_set, root=root)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        # With the name, a rank that runs no backward is reported, and matches no other call by accident.
        rows = collectives.gather(shape[0] if shape else 1, root, "gradient of gather", process_set)
        own = scatter(gradients[0], root, rows.tolist(), "gradient of gather", process_set)
        return [own.reshape(shape)]

    return differentiable(forward, backward, [tensor])[0]


def scatter(
    tensor: Tensor | None,
    root_rank: int,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return this rank's rows of the root's `tensor`: `splits[m]` of them for member m.

    With no `splits`, the rows are divided evenly, and the first ranks get any that are left over.

    On the other ranks, `tensor` only gives the dtype and the shape of a row, and `splits` is ignored. With
    `out`, they may pass None for `tensor`.

    The root's gradient joins those of all members. Each must pass a tensor that requires a gradient, and run
    backward through its result.
    """
    if out is not None:
        refuse_gradient([tensor])
    elif isinstance(tensor, Tensor) and tensor.requires_grad:
        return _scatter_with_gradient(tensor, root_rank, splits, name, process_set)
    return collectives.scatter(tensor, root_rank, splits, name, process_set, out=out)


def _scatter_with_gradient(
    tensor: Tensor, root: int, splits: Splits | None, name: str | None, process_set: ProcessSet
) -> Tensor:
    shape = tensor.shape

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [collectives.scatter(inputs[0], root, splits, name, process_set)]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [padded(gather(gradients[0], root, "gradient of scatter", process_set), shape[0])]

    return differentiable(forward, backward, [tensor])[0]


def reduce(
    tensor: Value,
    root_rank: int,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Value | None:
    """Like `allreduce`, but only `root_rank` gets the result. It takes any `op` but `Adasum`.

    The other ranks get None, and ignore `out`. They could not take part in a backward pass, so `backward()`
    through the result raises an error.
    """

    def forward(inputs: Sequence[Any]) -> list[Any]:
        return [
            collectives.reduce(
                inputs[0],
                root_rank,
                name,
                tensors_only(compression),
                op,
                prescale_factor,
                postscale_factor,
                process_set,
                out=out,
            )
        ]

    def backward(gradients: Sequence[Tensor]) -> NoReturn:
        raise RuntimeError(
            "hvd.reduce() has no gradient, since only the root has a result. "
            "Use hvd.allreduce(), and run backward() on every rank."
        )

    inputs: list[Any] = [tensor] if out is None else refuse_gradient([tensor])
    results: list[Any] = (
        differentiable(forward, backward, inputs) if session().rank == root_rank else forward(inputs)
    )
    result: Value | None = results[0]
    return result
