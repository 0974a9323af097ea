"""Broadcast. `root_rank` is a global rank, in a process set too."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdcpp._core import ProcessSet, global_process_set, rank
from hvdcpp._native import BROADCAST
from hvdcpp.torch._collectives.allreduce import allreduce
from hvdcpp.torch._collectives.autograd import differentiable
from hvdcpp.torch._collectives.direct import export_if_plain, overwrite
from hvdcpp.torch._collectives.requests import ASYNC, IN_PLACE, SINGLE, WAIT, Sum, submit_overwriting


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return the root's `tensor`. The gradient is the ranks' average on the root, and zeros elsewhere."""
    if capsule := export_if_plain(tensor, name):
        return overwrite(BROADCAST, tensor, capsule, False, name, process_set, Sum, 1.0, 1.0, root_rank)

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [submit_overwriting(WAIT | SINGLE, BROADCAST, inputs, name, process_set, root=root_rank)]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], process_set=process_set)
        return [average if rank() == root_rank else torch.zeros_like(average)]

    return differentiable(forward, backward, [tensor])[0]


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Overwrite `tensor` with the root's, and return it."""
    if capsule := export_if_plain(tensor, name, Sum, False):
        return overwrite(BROADCAST, tensor, capsule, True, name, process_set, Sum, 1.0, 1.0, root_rank)
    submit_overwriting(WAIT | IN_PLACE, BROADCAST, [tensor], name, process_set, root=root_rank)
    return tensor


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `broadcast` and return a handle for `synchronize`."""
    handle: int = submit_overwriting(ASYNC | SINGLE, BROADCAST, [tensor], name, process_set, root=root_rank)
    return handle


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `broadcast_` and return a handle for `synchronize`."""
    form = ASYNC | IN_PLACE | SINGLE
    handle: int = submit_overwriting(form, BROADCAST, [tensor], name, process_set, root=root_rank)
    return handle
