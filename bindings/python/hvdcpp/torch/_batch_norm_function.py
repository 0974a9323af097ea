"""`torch.nn.functional.batch_norm` in training mode, over the batches of all members of a process set."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hvdcpp._core import ProcessSet
from hvdcpp.torch._collectives import Sum, allreduce, allreduce_


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along_channels(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.dim() - 2))


def _joined_moments(batch: Tensor, process_set: ProcessSet) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all members, in float64."""
    sums = batch.new_zeros((3, batch.shape[1]), dtype=torch.float64)
    if batch.numel() > 0:
        variance, mean = (m.double() for m in torch.var_mean(batch, _all_but_channels(batch), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * (
            batch.numel() // len(mean)
        )
    count, total, squares = allreduce_(sums, op=Sum, process_set=process_set)
    mean = total / count
    return count, mean, (squares / count - mean.square()).clamp_(min=0)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of the batch, the weight and the bias."""
    batch, weight, count, mean, inverse_std = ctx.saved_tensors
    dims = _all_but_channels(batch)
    normalized = (batch - _along_channels(mean, batch)).mul_(_along_channels(inverse_std, batch))
    weight_gradient, bias_gradient = (gradient * normalized).sum(dims), gradient.sum(dims)
    if not ctx.needs_input_grad[0]:
        return None, weight_gradient, bias_gradient
    sums = torch.stack([weight_gradient, bias_gradient])
    slope, shift = allreduce_(sums, op=Sum, process_set=ctx.process_set).div_(count)
    scale = inverse_std if weight is None else inverse_std * weight
    normalized.mul_(_along_channels(slope, batch)).add_(_along_channels(shift, batch))
    return (gradient - normalized).mul_(_along_channels(scale, batch)), weight_gradient, bias_gradient


def _differentiable_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The same for `create_graph=True`.

    To autograd the saved statistics are constants, so they are computed from the batch again. All members
    must build the same graph, so nothing here depends on the size of the batch.
    """
    batch, weight, count, mean, _ = ctx.saved_tensors
    dims = _all_but_channels(batch)
    centered = batch - _along_channels(mean, batch)
    sums = torch.stack([x.sum(dims) for x in (centered, centered.square(), gradient, gradient * centered)])
    # The value of `offset` is zero, but its derivative is that of the mean.
    offset, square, shift, product = allreduce(sums, op=Sum, process_set=ctx.process_set) / count
    inverse_std = (square - offset.square() + ctx.eps).rsqrt()
    normalized = (centered - _along_channels(offset, batch)) * _along_channels(inverse_std, batch)
    slope = (product - offset * shift) * inverse_std
    scale = inverse_std if weight is None else inverse_std * weight
    residual = gradient - normalized * _along_channels(slope, batch) - _along_channels(shift, batch)
    return residual * _along_channels(scale, batch), (gradient * normalized).sum(dims), gradient.sum(dims)


class _Normalize(torch.autograd.Function):
    """Normalises by the joined batch's statistics; its backward accounts for how they depend on the batch."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        process_set: ProcessSet,
    ) -> Tensor:
        ctx.save_for_backward(batch, weight, count, mean, (variance + eps).rsqrt())
        ctx.eps, ctx.process_set, ctx.precision = eps, process_set, mean.dtype
        weight, bias = (None if p is None else p.to(mean.dtype) for p in (weight, bias))
        return functional.batch_norm(batch, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # For a batch that needs no gradient, the statistics are indeed constants.
        needs_graph = torch.is_grad_enabled() and ctx.needs_input_grad[0]
        gradients = (_differentiable_gradients if needs_graph else _gradients)(
            ctx, gradient.to(ctx.precision)
        )
        needed = (value if is_needed else None for value, is_needed in zip(gradients, ctx.needs_input_grad))
        return (*needed, None, None, None, None, None)


def sync_batch_norm(
    batch: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    process_set: ProcessSet,
) -> Tensor:
    """Normalises this rank's part of the joined batch, and updates any running statistics."""
    precision = torch.promote_types(batch.dtype, torch.float32)
    with torch.no_grad():
        count, mean, variance = _joined_moments(batch.to(precision), process_set)
        if batch.numel() <= batch.shape[1] and count[0] <= 1:
            raise ValueError("Expected more than 1 value per channel over all ranks when training")
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    statistics = (value.to(precision) for value in (count, mean, variance))
    output: Tensor = _Normalize.apply(batch, weight, bias, *statistics, eps, process_set)
    return output
