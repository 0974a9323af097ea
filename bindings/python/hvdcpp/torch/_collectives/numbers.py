"""Plain numbers in collectives. They travel as CPU tensors with no dimensions."""

from __future__ import annotations

import torch
from torch import Tensor

from hvdcpp._core.ops import Adasum, Average, Product, Sum, plain_value

_INT64 = range(-(2**63), 2**63)
# Up to here, float64 holds every integer.
_LARGEST_EXACT = 2**53


def _dtype_for(number: complex, op: int | None, is_scaled: bool) -> torch.dtype:
    """The dtype of what Python's own arithmetic would give: `sum` counts bools, and `/` gives a float."""
    if not isinstance(number, int):
        return torch.float64 if isinstance(number, float) else torch.complex128
    if number not in _INT64:
        raise ValueError("this integer does not fit in 64 bits. Pass a float, or use allgather_object().")
    if (is_scaled or op in (Average, Adasum)) and abs(number) <= _LARGEST_EXACT:
        return torch.float64
    return torch.bool if isinstance(number, bool) and op not in (Sum, Product) else torch.int64


def tensor_of_number(given: object, in_place: bool, op: int | None, is_scaled: bool) -> Tensor:
    """`op` is None for a collective that only moves the number."""
    number = plain_value(given) if getattr(given, "shape", None) == () else given
    if not isinstance(number, (int, float, complex)):
        raise ValueError(f"expected a tensor or a number, not {type(given).__name__}. Use torch.as_tensor().")
    if in_place:
        raise ValueError(
            f"cannot write a result into this {type(given).__name__}. Pass a tensor, or call the form "
            "without the trailing underscore, which returns the result."
        )
    number = int(number) if isinstance(number, int) and not isinstance(number, bool) else number
    return torch.tensor(number, dtype=_dtype_for(number, op, is_scaled), device="cpu")
