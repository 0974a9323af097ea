"""The tensors that the gradient reducer lends to the runtime, as core/training/gradients.h describes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hvdcpp import _native
from hvdcpp.torch._collectives import Compression, Compressor, kernel_form

_CASTS = {_native.AS_FLOAT16: torch.float16, _native.AS_BFLOAT16: torch.bfloat16}
_is_cuda: Callable[[Tensor], bool] = operator.attrgetter("is_cuda")


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    list(map(Tensor.copy_, targets, sources))


def _decompress_each(
    compression: Compressor, targets: Sequence[Tensor], results: Sequence[tuple[Tensor, Any]]
) -> None:
    for target, (compressed, ctx) in zip(targets, results):
        target.copy_(compression.decompress(compressed, ctx))


class Loan:
    """Gradients that the runtime reduces in place, or copies of them, such as compressed ones."""

    def __init__(
        self,
        gradients: dict[int, Tensor],
        compression: Compressor = Compression.none,
        in_use: Iterable[int] = (),
        after_settling: Iterable[Callable[[], None]] = (),
    ) -> None:
        """The memory of the gradients under the keys `in_use` must stay as it is until `settle`."""
        self._lent = gradients
        # They run from the last to the first.
        self._settlements = list(after_settling)
        if in_use:
            self._lend_copies(list(in_use), Tensor.clone)
        # The runtime itself rounds to int8, and to 16 bits on a GPU.
        form = kernel_form(compression)
        if form in _CASTS:
            on_host = map(operator.not_, map(_is_cuda, gradients.values()))
            is_cast = map(operator.and_, on_host, map(Tensor.is_floating_point, gradients.values()))
            self._lend_copies(list(compress(gradients, is_cast)), Tensor.to, repeat(_CASTS[form]))
        elif form == _native.AS_IS and compression is not Compression.none:
            self._lend_compressed(compression)
        self.capsules = list(map(to_dlpack, gradients.values()))

    def _lend_copies(
        self, keys: list[int], copy: Callable[..., Tensor], *arguments: Iterable[object]
    ) -> None:
        originals = list(map(Tensor.detach, map(self._lent.__getitem__, keys)))
        copies = list(map(copy, originals, *arguments))
        self._lent.update(zip(keys, copies))
        self._settlements.append(functools.partial(_copy_each, originals, copies))

    def _lend_compressed(self, compression: Compressor) -> None:
        originals = list(map(Tensor.detach, self._lent.values()))
        results = list(map(compression.compress, originals))
        self._lent.update(zip(list(self._lent), (compressed for compressed, _ in results)))
        self._settlements.append(functools.partial(_decompress_each, compression, originals, results))

    def settle(self) -> None:
        for settlement in reversed(self._settlements):
            settlement()
