"""The short way for a call on one ordinary tensor, where Python would be most of the cost."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hvdcpp._core import ProcessSet, id_of
from hvdcpp._core.session import session
from hvdcpp._native import ALLREDUCE
from hvdcpp.torch._collectives.requests import Adasum, Sum, handle_for, mark_written, result_like

_TYPES = frozenset({Tensor, torch.nn.Parameter})
_DTYPES = frozenset(
    {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8}
)


def export_if_plain(tensor: Tensor, name: str | None, op: int = Sum, is_differentiable: bool = True) -> Any:
    """The tensor's capsule; None if the call needs the general way, which also explains what is wrong."""
    if type(tensor) not in _TYPES or tensor.dtype not in _DTYPES or op == Adasum or tensor.is_neg():
        return None
    if (is_differentiable and tensor.requires_grad) or not (name is None or type(name) is str):
        return None
    try:
        return to_dlpack(tensor)
    except (RuntimeError, BufferError, ValueError):
        return None


def perform(
    kind: int,
    capsule: Any,
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    splits: Sequence[int] | None = None,
) -> list[Any]:
    """Runs a collective whose result the runtime allocates."""
    results: list[Any] = session().submit(
        True, kind, [capsule], None, name or "", id_of(process_set), op, prescale, postscale, 0, splits, False
    )
    return results


def overwrite(
    kind: int,
    tensor: Tensor,
    capsule: Any,
    in_place: bool,
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
    root: int,
) -> Tensor:
    """Runs a collective whose result has its input's shape."""
    result = tensor if in_place else result_like(tensor)
    outputs = None if in_place else [to_dlpack(result)]
    session().submit(
        True,
        kind,
        [capsule],
        outputs,
        name or "",
        id_of(process_set),
        op,
        prescale,
        postscale,
        root,
        None,
        False,
    )
    if in_place:
        mark_written((tensor,))
    return result


def start_allreduce_(
    tensor: Tensor,
    capsule: Any,
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
) -> int:
    """Loops start these by the thousand, so each leaves little for the garbage collector to walk."""
    pending = session().submit(
        False,
        ALLREDUCE,
        [capsule],
        None,
        name or "",
        id_of(process_set),
        op,
        prescale,
        postscale,
        0,
        None,
        False,
    )
    return handle_for(pending, functools.partial(_written, tensor))


def _written(tensor: Tensor, _results: list[Any]) -> Tensor:
    mark_written((tensor,))
    return tensor
