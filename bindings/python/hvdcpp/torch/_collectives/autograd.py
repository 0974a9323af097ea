"""Gives collectives their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    """Saves no tensor, so backward may run once for each output of a group."""

    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_step = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, *ctx.backward_step(gradients))


def differentiable(forward: Step, backward: Step, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`forward(tensors)`, with `backward` as its gradient if any of them needs one."""
    if torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors):
        return list(_Collective.apply(forward, backward, *tensors))
    return list(forward(tensors))
