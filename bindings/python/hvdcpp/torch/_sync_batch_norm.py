"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hvdcpp._core import size
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import Sum, allreduce_


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along_channels(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.dim() - 2))


def _joined_moments(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all ranks, in float64."""
    sums = batch.new_zeros((3, batch.shape[1]), dtype=torch.float64)
    if batch.numel() > 0:
        variance, mean = (m.double() for m in torch.var_mean(batch, _all_but_channels(batch), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * (
            batch.numel() // len(mean)
        )
    count, total, squares = allreduce_(sums, op=Sum)
    mean = total / count
    return count, mean, (squares / count - mean.square()).clamp_(min=0)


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
    ) -> Tensor:
        ctx.save_for_backward(batch, weight, count, mean, (variance + eps).rsqrt())
        weight, bias = (None if p is None else p.to(mean.dtype) for p in (weight, bias))
        return functional.batch_norm(batch, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight, count, mean, inverse_std = ctx.saved_tensors
        dims = _all_but_channels(batch)
        gradient = gradient.to(mean.dtype)
        normalized = (batch - _along_channels(mean, batch)).mul_(_along_channels(inverse_std, batch))
        weight_gradient, bias_gradient = (gradient * normalized).sum(dims), gradient.sum(dims)
        needs_batch, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        batch_gradient = None
        if needs_batch:
            slope, shift = allreduce_(torch.stack([weight_gradient, bias_gradient]), op=Sum).div_(count)
            scale = inverse_std if weight is None else inverse_std * weight
            normalized.mul_(_along_channels(slope, batch)).add_(_along_channels(shift, batch))
            batch_gradient = (gradient - normalized).mul_(_along_channels(scale, batch))
        own = batch_gradient, weight_gradient if needs_weight else None, bias_gradient if needs_bias else None
        return (*own, None, None, None, None)


class SyncBatchNorm(_compat.BatchNormBase):
    """BatchNorm of any dimension, with the statistics of all ranks' batches, which may differ in size.

    Weight and bias gradients stay local, for the optimizer to average. Evaluation with running statistics
    does not communicate.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        precision = torch.promote_types(input.dtype, torch.float32)
        with torch.no_grad():
            count, mean, variance = _joined_moments(input.to(precision))
            if input.numel() <= input.shape[1] and count[0] <= 1:
                raise ValueError("Expected more than 1 value per channel over all ranks when training")
            if self.training and self.track_running_stats:
                self._track(mean, variance * count / (count - 1))
        statistics = (value.to(precision) for value in (count, mean, variance))
        output: Tensor = _Normalize.apply(input, self.weight, self.bias, *statistics, self.eps)
        return output

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.num_batches_tracked is None or self.running_mean is None or self.running_var is None:
            return
        self.num_batches_tracked.add_(1)
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
