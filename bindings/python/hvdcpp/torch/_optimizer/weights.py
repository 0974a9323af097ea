"""Shows an optimizer's weights to the comparison of replicas. core/training/gradients.h has the methods."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from hvdcpp.torch._collectives import resolved

_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch widens what it sums, so this bounds the memory that a digest takes.
_DIGEST_CHUNK = 1 << 22
_version_of = operator.attrgetter("_version")


class _Loan(NamedTuple):
    capsules: list[Any]


def _fingerprint(parameter: Tensor) -> Tensor:
    """A CPU tensor that tells these weights from others, whatever their layout."""
    is_ordinary = type(parameter) is nn.Parameter and parameter.dtype in _COMMON_DTYPES
    if is_ordinary and parameter.layout == torch.strided and parameter.is_cpu:
        return resolved(parameter)
    weight = resolved(parameter.detach())
    if weight.is_sparse:
        weight = weight.coalesce().values()
    if type(weight) is not Tensor or weight.layout != torch.strided or weight.is_meta:
        return torch.empty(0, device="cpu")  # It has no plain memory to compare.
    if weight.is_complex():
        weight = torch.view_as_real(weight)
    bits = weight.view(_INTEGERS[weight.element_size()])
    if not bits.is_cuda:
        return bits.cpu()
    return torch.stack(
        [chunk.sum(dtype=torch.int64) for chunk in bits.reshape(-1).split(_DIGEST_CHUNK)]
    ).cpu()


class Weights:
    def __init__(self, parameters: Sequence[Tensor], names: Sequence[str]) -> None:
        self.parameters = parameters
        self._names = names
        self._writes = self._count_writes()

    def name_of(self, index: int) -> str:
        return self._names[index]

    def lend_weights(self) -> _Loan:
        return _Loan([to_dlpack(_fingerprint(parameter)) for parameter in self.parameters])

    def note_weights(self) -> None:
        """The optimizer has ended a step."""
        self._writes = self._count_writes()

    def weights_were_edited(self) -> bool:
        return self._count_writes() != self._writes

    def _count_writes(self) -> int:
        return sum(map(_version_of, self.parameters))
