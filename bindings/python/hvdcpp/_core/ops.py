"""The reduction ops, and how the arguments that name one are read.

The ops are numbered as in Horovod. Other libraries number theirs differently, so those are read by name.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any


class Op(int):
    """An int in all but its type, which tells `hvd.Sum` from the 1 in `average=1`."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __deepcopy__(self, memo: object) -> Op:
        return self


Average: int = Op(0)
"""The sum over the ranks, divided by their number."""
Sum: int = Op(1)
"""The sum over the ranks."""
Adasum: int = Op(2)
"""Adaptive summation, which adds vectors that are orthogonal and averages those that are parallel."""
Min: int = Op(3)
"""The smallest of the ranks' values, for each element."""
Max: int = Op(4)
"""The largest of the ranks' values, for each element."""
Product: int = Op(5)
"""The product of the ranks' values, for each element."""
BitwiseAnd: int = Op(6)
"""The bitwise AND of the ranks' integers or bools."""
BitwiseOr: int = Op(7)
"""The bitwise OR of the ranks' integers or bools."""
BitwiseXor: int = Op(8)
"""The bitwise exclusive OR of the ranks' integers or bools."""

_BY_NAME = {
    "AVERAGE": Average, "AVG": Average, "MEAN": Average, "SUM": Sum, "ADASUM": Adasum,
    "MIN": Min, "MAX": Max, "PRODUCT": Product, "PROD": Product,
    "BAND": BitwiseAnd, "BOR": BitwiseOr, "BXOR": BitwiseXor,
}  # fmt: skip


def plain_value(value: Any) -> Any:
    """The Python value in a NumPy scalar, or in an array or a tensor with one element; else `value`."""
    has_one_element = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", [0]))
    return value.item() if has_one_element else value


def _name_of(op: Any) -> str | None:
    """The name of an enum's member, such as one of torch's ReduceOp, or of an op of mpi4py."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(op, mpi.Op):
        return next((name for name in _BY_NAME if hasattr(mpi, name) and op == getattr(mpi, name)), None)
    # An instance of ReduceOp has the member in `op`.
    name = getattr(getattr(op, "op", op), "name", None)
    return name.upper() if isinstance(name, str) else None


def read_op(op: Any) -> int:
    """The op of ours that `op` stands for. The runtime checks the range of a number."""
    if type(op) is Op or type(op) is int:
        return op
    if (name := _name_of(op)) in _BY_NAME:
        return _BY_NAME[name]
    number = plain_value(op)
    if isinstance(number, int) and not isinstance(number, bool):
        return int(number)
    raise ValueError(
        f"op is {op!r}. Use hvd.Average, Sum, Adasum, Min, Max, Product, BitwiseAnd, BitwiseOr or BitwiseXor."
    )


def _read_average(average: Any) -> int:
    flag = plain_value(average)
    # Any other text is a name that has slipped into this place, and has always given the average.
    is_truth_value = type(flag) in (bool, int, float) and flag in (0, 1)
    if is_truth_value or (isinstance(flag, str) and flag.upper() not in _BY_NAME):
        return Average if flag else Sum
    # hvd.Sum is 1 and hvd.Average is 0, so each would give the other if it were read as a truth value.
    given = "an op" if type(average) is Op else repr(average)
    raise ValueError(
        f"allreduce: the second argument is `average`, which takes True or False, but it is {given}. "
        "Pass an op by keyword, such as op=hvd.Sum."
    )


def op_from(average: bool | None, op: int | None, depth: int = 2) -> int:
    """The op that an all-reduce's arguments ask for. `depth` frames lie between this one and the user's."""
    if average is None:
        return Average if op is None else op if type(op) is Op else read_op(op)
    if op is not None:
        raise ValueError("allreduce: op supersedes average. Pass only op.")
    op = _read_average(average)
    warnings.warn(
        "average= is deprecated; use op=hvd.Average or op=hvd.Sum", DeprecationWarning, stacklevel=depth + 2
    )
    return op
