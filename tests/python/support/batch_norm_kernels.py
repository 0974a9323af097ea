"""torch's fused BatchNorm operators, which exist only for CUDA, for the emulated GPU.

The emulation computes with CPU kernels, so these are registered as such. They refuse what the real kernels
refuse, and also what those would read out of bounds.
"""

import functools

import torch


def _precision(dtype):
    return torch.promote_types(dtype, torch.float32)


def _require(name, tensor, dtype, *shape):
    assert tensor.dtype == dtype, f"Expected {name} to have type {dtype} but got {tensor.dtype}"
    assert tensor.shape == shape, f"{name} is {tensor.shape}, not {shape}"


def _rows(batch, **statistics):
    """The batch with its channels last. The kernels for that layout take vectors by their address alone."""
    assert batch.numel() > 0, "a kernel cannot be launched on an empty batch"
    for name, vector in statistics.items():
        _require(name, vector, _precision(batch.dtype), batch.shape[1])
        assert vector.is_contiguous(), f"{name} has gaps"
    return batch.movedim(1, -1).to(_precision(batch.dtype))


def _like(batch, rows):
    return torch.empty_like(batch).copy_(rows.movedim(-1, 1))


def _parameter_dtype(batch, *parameters):
    """The first parameter decides whether all have the batch's dtype or that of the statistics."""
    given = [parameter for parameter in parameters if parameter is not None]
    dtype = batch.dtype if not given or given[0].dtype == batch.dtype else _precision(batch.dtype)
    for parameter in given:
        _require("weight", parameter, dtype, batch.shape[1])
    return dtype


def batch_norm_stats(batch, eps):
    variance, mean = torch.var_mean(_rows(batch).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps).rsqrt().nan_to_num(nan=torch.nan, posinf=0)


def batch_norm_elemt(batch, weight, bias, mean, invstd, eps):
    _parameter_dtype(batch, weight, bias)
    rows = (_rows(batch, mean=mean, invstd=invstd) - mean) * invstd
    return _like(batch, rows * (1 if weight is None else weight) + (0 if bias is None else bias))


def batch_norm_gather_stats_with_counts(
    batch, means, invstds, running_mean, running_var, momentum, eps, counts
):
    dtype = (batch if running_mean is None else running_mean).dtype
    members, channels = means.shape
    _require("mean", means, _precision(dtype), members, channels)
    _require("invstd", invstds, _precision(dtype), members, channels)
    _require("counts", counts, dtype, members)
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    assert counts[0] > 0, "the kernel divides by the first count"
    assert total < 2**31, "the kernel counts in 32 bits"
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            _require("running_mean", running, dtype, channels)
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (variance + eps).rsqrt()


def batch_norm_backward_reduce(gradient, batch, mean, invstd, weight, for_batch, for_weight, for_bias):
    _require("grad_output", gradient, batch.dtype, *batch.shape)
    assert weight is not None or not (for_weight or for_bias), "these gradients take the weight's options"
    dtype = _parameter_dtype(batch, weight)
    centered = _rows(batch, mean=mean, invstd=invstd) - mean
    total, product = (rows.flatten(0, -2).sum(0) for rows in (_rows(gradient), _rows(gradient) * centered))
    results = total, product, (product * invstd).to(dtype), total.to(dtype, copy=True)
    are_wanted = for_batch, for_batch, for_weight, for_bias
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, are_wanted))


def batch_norm_backward_elemt(gradient, batch, mean, invstd, weight, total, product, counts):
    _require("grad_output", gradient, batch.dtype, *batch.shape)
    _require("count", counts, torch.int32, len(counts))
    if weight is not None:
        _require("weight", weight, _precision(batch.dtype), batch.shape[1])
    centered = _rows(batch, mean=mean, invstd=invstd, sum_dy=total, sum_dy_xmu=product) - mean
    rows = _rows(gradient) - (total + centered * invstd**2 * product) / counts.sum()
    return _like(batch, rows * invstd * (1 if weight is None else weight))


KERNELS = [
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
]


@functools.cache
def install():
    """The cache keeps the library alive, and with it the kernels."""
    library = torch.library.Library("aten", "IMPL")
    for kernel in KERNELS:
        library.impl(kernel.__name__, kernel, "CPU")
    return library
