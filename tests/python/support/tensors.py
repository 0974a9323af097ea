"""Inputs that every rank can compute for every rank, and what the collectives must make of them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import hvdcpp.torch as hvd
from support.devices import DEVICE

UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, *UNSIGNED]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
NUMBERS = [*INTEGERS, *FLOATS, *COMPLEX]
SUMMABLE = [torch.bool, *NUMBERS]
MOVABLE = [*SUMMABLE, torch.float8_e4m3fn, torch.float8_e5m2]

_ACCUMULATORS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def all_ranks() -> list[int]:
    return list(range(hvd.size()))


def last_rank() -> int:
    return hvd.size() - 1


def sample(rank: int, shape: Sequence[int], dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Whole numbers so small that their sums and products are exact in every dtype and in any order."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    draw = functools.partial(torch.randint, generator=generator, device="cpu")
    if dtype == torch.bool:
        numbers = draw(0, 2, shape)
    elif dtype.is_complex:
        numbers = torch.view_as_complex(draw(-5, 6, (*shape, 2)).float())
    else:
        numbers = draw(0 if dtype in UNSIGNED else -5, 6, shape)
    return numbers.to(dtype).to(DEVICE)


def samples(shape: Sequence[int], dtype: torch.dtype = torch.float32, seed: int = 0) -> list[Tensor]:
    """The `sample` of each rank."""
    return [sample(rank, shape, dtype, seed) for rank in all_ranks()]


def noises(shape: Sequence[int], dtype: torch.dtype = torch.float32, seed: int = 0) -> list[Tensor]:
    """For each rank, numbers that use all their bits, so that each rounding shows in a result."""
    generator = torch.Generator().manual_seed(seed)
    widest = torch.complex128 if dtype.is_complex else torch.float64
    draws = (torch.randn(shape, dtype=widest, generator=generator, device="cpu") for _ in all_ranks())
    return [(30 * numbers).to(dtype).to(DEVICE) for numbers in draws]


def mine(inputs: Sequence[Tensor]) -> Tensor:
    """A copy of this rank's input, so that a collective cannot change what the test expects."""
    return inputs[hvd.rank()].clone()


def reduced(inputs: Sequence[Tensor], op: int, prescale: float = 1.0, postscale: float = 1.0) -> Tensor:
    """Prescale and round each input, reduce in rank order, then divide, postscale and round once."""
    dtype = inputs[0].dtype
    inexact = dtype.is_floating_point or dtype.is_complex
    accumulator = _ACCUMULATORS.get(dtype, dtype) if inexact else torch.int64
    combine = {hvd.Min: torch.minimum, hvd.Max: torch.maximum, hvd.Product: torch.mul}.get(op, torch.add)
    terms = [_scaled(tensor.to(accumulator), prescale).to(dtype).to(accumulator) for tensor in inputs]
    result = functools.reduce(combine, terms)
    if op == hvd.Average:
        result = _divided(result, len(inputs))
    return _scaled(result, postscale).to(dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    if tensor.is_complex():
        return torch.view_as_complex(_scaled(torch.view_as_real(tensor), factor))
    if tensor.is_floating_point():
        return tensor * torch.full_like(tensor, factor)
    return (tensor.double() * factor).long()


def _divided(tensor: Tensor, count: int) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_complex(_divided(torch.view_as_real(tensor), count))
    rounding = None if tensor.is_floating_point() else "trunc"
    return torch.div(tensor, torch.full_like(tensor, count), rounding_mode=rounding)


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, also for the dtypes that older versions of torch can only convert."""
    return torch.cat([_widened(tensor) for tensor in tensors]).to(tensors[0].dtype)


def my_rows(tensor: Tensor) -> Tensor:
    """This rank's share of a reducescatter: the first ranks get the rows that are left over."""
    return tensor.tensor_split(hvd.size())[hvd.rank()]


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)


def assert_equal(actual: Tensor, expected: Tensor, case: object = "") -> None:
    """Demand the same dtype, shape and values. `case` tells the turns of a loop apart."""
    label = f"{case} ({expected.dtype}, {list(expected.shape)})"
    assert isinstance(actual, Tensor), f"{label}: got {actual!r}"
    assert actual.dtype == expected.dtype, f"{label}: got {actual.dtype}"
    assert actual.shape == expected.shape, f"{label}: got the shape {list(actual.shape)}"
    actual, expected = _widened(actual.detach().cpu()), _widened(expected.detach().cpu())
    # assert_close is slow, and its first call takes seconds, so it only explains a failure.
    if not ((actual == expected) | (actual.isnan() & expected.isnan())).all():
        torch.testing.assert_close(
            actual,
            expected,
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda difference: f"{label}: {difference}\nactual: {actual}\nexpected: {expected}",
        )


def assert_all_equal(actual: Sequence[Tensor], expected: Sequence[Tensor], case: object = "") -> None:
    assert len(actual) == len(expected), f"{case}: got {len(actual)} tensors for {len(expected)}"
    for index, pair in enumerate(zip(actual, expected)):
        assert_equal(*pair, case=f"{case} tensor {index}")


def digest(tensors: Iterable[Tensor]) -> str:
    """A fingerprint of the tensors' bits."""
    fingerprint = hashlib.sha256()
    for tensor in tensors:
        dense = tensor.detach().cpu().to_dense().contiguous()
        fingerprint.update(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    return fingerprint.hexdigest()


def assert_runtime_works() -> None:
    inputs = samples([3], seed=99)
    assert_equal(hvd.allreduce(mine(inputs), op=hvd.Sum), reduced(inputs, hvd.Sum), "a later allreduce")
