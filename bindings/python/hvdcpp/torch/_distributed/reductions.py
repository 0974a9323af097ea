"""Translates c10d's ReduceOp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from hvdcpp.torch._distributed.errors import InvalidCallError

# The runtime's numbers.
AVERAGE, SUM, _MIN, _MAX, _PRODUCT, _BIT_AND, _BIT_OR, _BIT_XOR = 0, 1, 3, 4, 5, 6, 7, 8

_OPS = {
    ReduceOp.SUM.value: SUM,
    ReduceOp.AVG.value: AVERAGE,
    ReduceOp.MIN.value: _MIN,
    ReduceOp.MAX.value: _MAX,
    ReduceOp.PRODUCT.value: _PRODUCT,
    ReduceOp.BAND.value: _BIT_AND,
    ReduceOp.BOR.value: _BIT_OR,
    ReduceOp.BXOR.value: _BIT_XOR,
}


def read_reduction(reduce_op: Any, inputs: Sequence[Tensor]) -> tuple[int, Sequence[Tensor]]:
    """The runtime's op, and the tensors to reduce with it: `inputs`, or scaled copies for PREMUL_SUM."""
    op = _OPS.get(int(reduce_op.op))
    if op is not None:
        return op, inputs
    kind, factor = reduce_op.__getstate__()
    if factor is None:
        raise InvalidCallError(
            f"hvdcpp cannot reduce with {kind}. PREMUL_SUM needs a factor, as in "
            "torch.distributed._make_nccl_premul_sum(0.5)."
        )
    # Each rank may have a factor of its own, which the runtime's prescale does not allow.
    return SUM, [_scaled(tensor, factor) for tensor in inputs]


def _scaled(tensor: Tensor, factor: float | Tensor) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InvalidCallError(f"PREMUL_SUM cannot scale {tensor.dtype}. Cast it to a floating-point dtype.")
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(()).to(tensor.device)
    return tensor.detach() * factor
