"""Reads many tensors for the checks, and waits for their GPU only once.

Small tensors are joined first, so that the launches follow the bytes and not the number of tensors.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from hvdcpp import _native
from hvdcpp.torch._collectives import resolved

_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# So many elements are joined and widened at a time, which bounds the memory that a check takes.
_CHUNK = 1 << 22
_ODD_FACTOR = 0x2545F4914F6CDD1D


class _Batch(NamedTuple):
    """Chunks of one device and dtype, and the position of the tensor from which each comes."""

    chunks: list[Tensor]
    positions: list[int]

    def joined(self) -> Tensor:
        return torch.cat(self.chunks) if len(self.chunks) > 1 else self.chunks[0]


def _flat(tensor: Tensor) -> Tensor:
    """Its elements in the order of memory, so that a layout such as channels_last needs no copy."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).reshape(-1)


def _row_major_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Like `tensor.reshape(-1)[start:stop]`, which would copy all of a tensor in another layout."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        return tensor.view(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first, last = start // row, (stop - 1) // row
    return tensor[first : last + 1].reshape(-1)[start - first * row : stop - first * row]


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Each holds the same elements whatever the tensor's layout, though not in the same order."""
    if tensor.numel() <= _CHUNK:
        yield _flat(tensor)
    else:
        for start in range(0, tensor.numel(), _CHUNK):
            yield _row_major_range(tensor, start, start + _CHUNK)


def _batches(tensors: Iterable[Tensor]) -> Iterator[_Batch]:
    """A tensor's chunks come in their order."""
    filling: dict[object, _Batch] = {}
    sizes: dict[object, int] = defaultdict(int)
    for position, tensor in enumerate(tensors):
        kind = tensor.device, tensor.dtype
        for chunk in _chunks(tensor):
            if sizes[kind] + len(chunk) > _CHUNK:
                del sizes[kind]
                yield filling.pop(kind)
            batch = filling.setdefault(kind, _Batch([], []))
            batch.chunks.append(chunk)
            batch.positions.append(position)
            sizes[kind] += len(chunk)
    yield from filling.values()


def _to_host(results: Sequence[Tensor]) -> list[int]:
    """The elements of these vectors, in one copy."""
    return torch.cat([result.to(results[0].device) for result in results]).tolist() if results else []


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.element_size()])


def _running_sums(batch: _Batch) -> Tensor:
    """The batch's sum up to the end of each chunk. Indexing would have to send those places to the GPU."""
    if len(batch.chunks) == 1:
        return batch.chunks[0].sum(0, keepdim=True, dtype=torch.int64)
    sums = batch.joined().cumsum(0, dtype=torch.int64)
    ends = itertools.accumulate(map(len, batch.chunks))
    return torch.cat([sums[end - 1 : end] if end else sums.new_zeros(1) for end in ends])


def digests(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor, the sums of its chunks' bits, on the CPU. The LibTorch adapter computes the same."""
    owners, results = [], []
    for batch in _batches(map(_bits, tensors)):
        owners.append(batch.positions)
        results.append(_running_sums(batch))
    running = torch.tensor(_to_host(results), dtype=torch.int64, device="cpu")
    sums: list[list[int]] = [[] for _ in tensors]
    for positions, part in zip(owners, running.split(list(map(len, owners)))):
        for position, total in zip(positions, part.diff(prepend=part.new_zeros(1)).tolist()):
            sums[position].append(total)
    return [torch.tensor(own, dtype=torch.int64, device="cpu") for own in sums]


def _comparable(parameter: Tensor) -> Tensor:
    is_ordinary = type(parameter) is nn.Parameter and parameter.dtype in _COMMON_DTYPES
    if is_ordinary and parameter.layout == torch.strided and parameter.is_cpu:
        return resolved(parameter)
    weight = resolved(parameter.detach())
    if weight.is_sparse:
        weight = weight.coalesce().values()
    if type(weight) is not Tensor or weight.layout != torch.strided or weight.is_meta:
        return torch.empty(0, device="cpu")  # It has no plain memory to compare.
    return weight if weight.is_cuda else _bits(weight).cpu()


def fingerprints(parameters: Iterable[Tensor]) -> list[Tensor]:
    """For each, a CPU tensor that tells its weights from others, whatever their layout."""
    weights = list(map(_comparable, parameters))
    on_gpu = iter(digests([weight for weight in weights if weight.is_cuda]))
    return [next(on_gpu) if weight.is_cuda else weight for weight in weights]


def _mixed_sum(batch: _Batch) -> Tensor:
    """A plain sum of the bits would miss a flip of the signs, or the halving of 4096 float64 values."""
    wide = batch.joined().to(torch.int64, copy=True).mul_(_ODD_FACTOR)
    return wide.bitwise_xor_(wide >> 29).sum(0, keepdim=True)


def checksum(tensors: Sequence[Tensor]) -> int:
    """A number below 2**64 that changes with the values of these dense tensors."""
    on_gpu = (_bits(resolved(tensor.detach())) for tensor in tensors if tensor.is_cuda and tensor.numel())
    on_host = [to_dlpack(resolved(tensor).cpu()) for tensor in tensors if not tensor.is_cuda]
    return (_native.checksum(on_host) + sum(_to_host(list(map(_mixed_sum, _batches(on_gpu)))))) % (1 << 64)


def any_nonzero(tensors: Sequence[Tensor]) -> bool:
    if any(tensor.any() for tensor in tensors if not tensor.is_cuda):
        return True
    on_gpu = (tensor.detach() for tensor in tensors if tensor.is_cuda)
    return any(_to_host([batch.joined().any(0, keepdim=True) for batch in _batches(on_gpu)]))


def items(scalars: Sequence[Tensor]) -> list[object]:
    """The `item()` of each, with one copy for each device and dtype."""
    found: dict[int, object] = {}
    for batch in _batches(scalars):
        found.update(zip(batch.positions, batch.joined().tolist()))
    return [found[position] for position in range(len(scalars))]
