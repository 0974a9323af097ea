"""Stores and rebuilds torch's dense tensors. It needs torch, so `packing` imports it only for a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class TensorBlob:
    """A tensor's memory as an item of a packed object. `description` holds what `rebuild` needs."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self.length = tensor.numel() * tensor.element_size()
        # The memory format is kept, since it decides which kernels run and so the last bits of their results.
        self._strides = (
            tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        ).stride()
        self.description = (
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            self._strides,
            tensor.device.type,
            tensor.requires_grad and tensor.is_leaf,
        )

    def identity(self) -> object:
        """A key that is equal for tied weights, so that they are stored once."""
        tensor = self._tensor
        address = tensor.data_ptr() or id(tensor)
        return address, tensor.stride(), tensor.is_conj(), tensor.is_neg(), self.description

    def copy_to(self, target: memoryview) -> None:
        if self.length:
            _over(target, self._tensor.dtype, self._tensor.shape, self._strides).copy_(self._tensor)


def rebuild(
    data: memoryview,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    device: str,
    requires_grad: bool,
    *,
    may_alias: bool,
) -> Tensor:
    """A GPU's tensor comes back on this rank's current GPU, or in host memory if it has none.

    With `may_alias`, a host tensor is a view of `data` and no copy.
    """
    if device == "cuda" and not torch.cuda.is_available():
        device = "cpu"
    with torch.inference_mode(False):
        if may_alias and device == "cpu" and len(data):
            return _over(data, getattr(torch, dtype), shape, strides).detach().requires_grad_(requires_grad)
        tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
        if len(data):
            tensor.copy_(_over(data, tensor.dtype, shape, strides))
        return tensor.requires_grad_(requires_grad)


def _over(memory: memoryview, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
