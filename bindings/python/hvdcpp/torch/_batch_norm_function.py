"""`torch.nn.functional.batch_norm` in training mode, over the batches of all members of a process set.

CUDA tensors take torch's fused kernels. The members add up their moments in either case, since torch's kernel
for joining statistics cannot take an empty batch, or a rank in join(), without a wait for the GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hvdcpp._core import ProcessSet
from hvdcpp.torch._collectives import Sum, allreduce, allreduce_

_Running = tuple[Tensor, Tensor]

_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# The kernel that updates running statistics counts in 32 bits. From here on, n / (n - 1) is 1 in float32.
_LARGEST_COUNT = 1 << 30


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


def _fused_moments(batch: Tensor, eps: float, process_set: ProcessSet) -> Tensor:
    """Three rows in float64: the count, mean and inverse standard deviation over all members."""
    if batch.numel() > 0:
        mean, inverse_std = torch.batch_norm_stats(batch, eps)
        sums = torch.stack([torch.ones_like(mean), mean, inverse_std]).double()
        sums[2].pow_(-2).addcmul_(sums[1], sums[1])
        sums.mul_(batch.numel() // len(mean))
    else:
        sums = batch.new_zeros((3, batch.shape[1]), dtype=torch.float64)
    allreduce_(sums, op=Sum, process_set=process_set)
    mean, square = sums[1:].div_(sums[0])
    # Every member's square includes `eps`.
    square.addcmul_(mean, mean, value=-1).clamp_(min=eps).rsqrt_()
    return sums


def _layout_for_kernels(batch: Tensor) -> torch.memory_format:
    layout = _CHANNELS_LAST.get(batch.dim(), torch.contiguous_format)
    is_kept = not batch.is_contiguous() and batch.is_contiguous(memory_format=layout)
    return layout if is_kept else torch.contiguous_format


def _for_kernels(parameter: Tensor | None, precision: torch.dtype) -> Tensor | None:
    """All of the kernels take a weight in the dtype of the statistics."""
    return None if parameter is None else parameter.to(precision).contiguous()


def _fused_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    batch, weight, count, mean, inverse_std = ctx.saved_tensors
    gradient = gradient.contiguous(memory_format=_layout_for_kernels(batch))
    tensors = gradient, batch, mean, inverse_std, _for_kernels(weight, mean.dtype)
    # The kernel gives a bias's gradient only beside a weight, but the first of its sums is just that.
    total, product, weight_gradient, _ = torch.batch_norm_backward_reduce(
        *tensors, True, ctx.needs_input_grad[1], False
    )
    if not ctx.needs_input_grad[0]:
        return None, weight_gradient, total
    shift, slope = allreduce_(torch.stack([total, product]), op=Sum, process_set=ctx.process_set).div_(count)
    # The kernel would divide by a count of 32 bits.
    one = count.new_ones(1, dtype=torch.int32)
    return torch.batch_norm_backward_elemt(*tensors, shift, slope, one), weight_gradient, total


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
        spread: Tensor,
        eps: float,
        process_set: ProcessSet,
        is_fused: bool,
    ) -> Tensor:
        """`spread` is the inverse standard deviation for the fused kernels, and otherwise the variance."""
        ctx.save_for_backward(batch, weight, count, mean, spread if is_fused else (spread + eps).rsqrt())
        ctx.eps, ctx.process_set, ctx.precision = eps, process_set, mean.dtype
        # The kernels cannot take an empty batch. Its sums in backward are zeros either way.
        ctx.is_fused = is_fused and batch.numel() > 0
        weight, bias = (_for_kernels(parameter, mean.dtype) for parameter in (weight, bias))
        if not is_fused:
            return functional.batch_norm(batch, mean, spread, weight, bias, training=False, eps=eps)
        if not ctx.is_fused:
            return torch.empty_like(batch)
        return torch.batch_norm_elemt(batch, weight, bias, mean, spread, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # For a batch that needs no gradient, the statistics are indeed constants.
        if torch.is_grad_enabled() and ctx.needs_input_grad[0]:
            gradients = _differentiable_gradients(ctx, gradient.to(ctx.precision))
        elif ctx.is_fused and not torch.is_grad_enabled():
            gradients = _fused_gradients(ctx, gradient)
        else:
            gradients = _gradients(ctx, gradient.to(ctx.precision))
        needed = (value if is_needed else None for value, is_needed in zip(gradients, ctx.needs_input_grad))
        return (*needed, None, None, None, None, None, None)


def _can_fuse(batch: Tensor, eps: float, *per_channel: Tensor | None) -> bool:
    """The kernels check no sizes or devices, so a mistake in those is left to the other way's errors."""
    # With no `eps`, the kernel's inverse standard deviation of a constant channel is zero.
    if not batch.is_cuda or batch.dtype not in _FUSED_DTYPES or eps <= 0 or batch.shape[1] == 0:
        return False
    return all(t is None or (t.shape == batch.shape[1:2] and t.device == batch.device) for t in per_channel)


def _check_count(batch: Tensor, count: Tensor) -> None:
    """Reading the count waits for the GPU, so a rank does so only if its own batch is too small."""
    if batch.numel() <= batch.shape[1] and count[0] <= 1:
        raise ValueError("Expected more than 1 value per channel over all ranks when training")


def _update(
    running: _Running, momentum: float | Tensor, count: Tensor, mean: Tensor, variance: Tensor
) -> None:
    for average, value in zip(running, (mean, variance * count / (count - 1))):
        share = momentum.to(average.dtype) if isinstance(momentum, Tensor) else momentum
        average.lerp_(value.to(average.dtype), share)


def _update_fused(running: _Running, momentum: float | Tensor, eps: float, statistics: Tensor) -> None:
    count, mean, inverse_std = statistics
    # The kernel takes the count in the running statistics' dtype, and 16 bits cannot hold it.
    if isinstance(momentum, Tensor) or any(average.dtype != mean.dtype for average in running):
        _update(running, momentum, count, mean, (inverse_std.pow(-2) - eps).clamp_(min=0))
        return
    means, counts = mean[None], count[:1].clamp(max=_LARGEST_COUNT)
    torch.batch_norm_gather_stats_with_counts(
        means, means, inverse_std[None], *running, momentum, eps, counts
    )


def sync_batch_norm(
    batch: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
    process_set: ProcessSet,
) -> Tensor:
    """Normalises this rank's part of the joined batch, and updates any running statistics."""
    precision = torch.promote_types(batch.dtype, torch.float32)
    running = None if running_mean is None or running_var is None else (running_mean, running_var)
    is_fused = _can_fuse(batch, eps, running_mean, running_var, weight, bias)
    if is_fused:
        batch = batch.contiguous(memory_format=_layout_for_kernels(batch))
    with torch.no_grad():
        if is_fused:
            statistics = _fused_moments(batch, eps, process_set).to(precision)
            _check_count(batch, statistics[0])
            if running is not None:
                _update_fused(running, momentum, eps, statistics)
        else:
            moments = _joined_moments(batch.to(precision), process_set)
            _check_count(batch, moments[0])
            if running is not None:
                _update(running, momentum, *moments)
            statistics = torch.stack(moments).to(precision)
    output: Tensor = _Normalize.apply(batch, weight, bias, *statistics.unbind(), eps, process_set, is_fused)
    return output
