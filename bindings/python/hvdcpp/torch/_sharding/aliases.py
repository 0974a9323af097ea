"""Finds parameters that are tied through their memory, as after `a.data = b.data`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def alias_groups(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each tensor, together with those that may overlap it. The order does not depend on addresses."""
    leaders = list(range(len(tensors)))
    spans = sorted((*span, index) for index, span in enumerate(map(_span, tensors)) if span is not None)
    leader = reach = 0
    for start, end, index in spans:
        if start >= reach:
            leader = index
        leaders[index], reach = leader, max(reach, end)
    groups: dict[int, list[Tensor]] = {}
    for leader, tensor in zip(leaders, tensors):
        groups.setdefault(leader, []).append(tensor)
    return list(groups.values())


def _span(tensor: Tensor) -> tuple[int, int] | None:
    if tensor.layout != torch.strided or tensor.numel() == 0 or not (start := tensor.data_ptr()):
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.element_size()
