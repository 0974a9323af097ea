"""What the differentiable collectives share: their node in the graph, and compression around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Union

import torch
from torch import Tensor

from hvdcpp._core.compression import compressed, is_int8
from hvdcpp.torch.compression import Compressor, NoneCompressor

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Splits = Union[Sequence[int], Tensor]
Value = TypeVar("Value", Tensor, float, complex)


class _TensorsOnly:
    """Compresses the tensors of a group, and leaves its numbers as they are."""

    def __init__(self, compression: Compressor) -> None:
        self._compression = compression

    def compress(self, value: Any) -> tuple[Any, Any]:
        return self._compression.compress(value) if isinstance(value, Tensor) else (value, None)

    def decompress(self, value: Any, ctx: Any) -> Any:
        return self._compression.decompress(value, ctx) if isinstance(value, Tensor) else value


def tensors_only(compression: Compressor) -> Compressor:
    return compression if compression is NoneCompressor or is_int8(compression) else _TensorsOnly(compression)


def compressed_tensors(
    compression: Compressor, values: Iterable[Any], collective: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    if compression is NoneCompressor:
        return collective(list(values))
    return compressed(_TensorsOnly(compression), values, collective)


class _Collective(torch.autograd.Function):
    """It saves no tensor, so backward may run once for each output of a group."""

    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_step = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, *ctx.backward_step(gradients))


def _needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def differentiable(forward: Step, backward: Step, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`forward(tensors)`, with `backward` as its gradient if any of them needs one."""
    if _needs_gradient(tensors):
        return list(_Collective.apply(forward, backward, *tensors))
    return list(forward(tensors))


def refuse_gradient(inputs: Iterable[Any]) -> list[Any]:
    """For a call with `out`: raises if any input needs a gradient, and else returns them."""
    values = list(inputs)
    if _needs_gradient(values):
        raise ValueError(
            "a collective with out= has no gradient, but its input requires one. Use the result of a call "
            "without out=, pass tensor.detach(), or call this under torch.no_grad()."
        )
    return values


def padded(gradient: Tensor, rows: int) -> Tensor:
    """The gradient of a tensor with this many rows, of which only the first ones were sent."""
    if len(gradient) == rows:
        return gradient
    return torch.cat([gradient, gradient.new_zeros((rows - len(gradient), *gradient.shape[1:]))])
