"""The collectives on values. They take numbers, arrays, tensors and variables, and return a tensor."""

from __future__ import annotations

from typing import Any

from hvdcpp._core import Average
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.ops import op_from
from hvdcpp.keras._framework import backend


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = NoneCompressor,
) -> Any:
    """Return the reduction of `value` over the ranks; by default the average."""
    result = backend.adapter.allreduce(
        backend.as_tensor(value),
        name=name,
        op=op_from(average, op, depth=1),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )
    return backend.evaluate(result)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the ranks' values, joined along the first dimension."""
    return backend.evaluate(backend.adapter.allgather(backend.as_tensor(value), name=name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the value of `root_rank`."""
    return backend.evaluate(backend.adapter.broadcast(backend.as_tensor(value), root_rank, name=name))


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Return this rank's rows of the reduction of `value`."""
    return backend.evaluate(backend.adapter.reducescatter(backend.as_tensor(value), name=name, op=op))


def broadcast_global_variables(root_rank: int) -> None:
    """Give all variables of a TensorFlow v1 graph the values of `root_rank`."""
    if backend.is_eager():
        raise RuntimeError(
            "broadcast_global_variables works only in a TensorFlow v1 graph. Pass "
            "hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank) to fit()."
        )
    backend.evaluate(backend.adapter.broadcast_global_variables(root_rank))
