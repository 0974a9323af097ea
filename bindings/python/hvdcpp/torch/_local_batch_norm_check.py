"""Warns when torch's own SyncBatchNorm trains in a job of several ranks, where it does not synchronise."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import nn

from hvdcpp._core import is_initialized, size
from hvdcpp._core.lifecycle import on_shutdown
from hvdcpp.torch import _compat

_has_warned = False


@_compat.called_while_compiling
def _warn_if_local() -> bool:
    """Returns whether the warning has been given, now or earlier."""
    global _has_warned
    if _has_warned or not is_initialized() or size() == 1:
        return _has_warned
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return False
    _has_warned = True
    warnings.warn(
        "torch.nn.SyncBatchNorm normalises over this rank's batch alone, because it finds no other ranks in "
        "torch.distributed. Use hvd.SyncBatchNorm: model = hvd.SyncBatchNorm.convert_sync_batchnorm(model).",
        RuntimeWarning,
        stacklevel=1,
    )
    return True


def _reset() -> None:
    global _has_warned
    _has_warned = False


def install() -> None:
    """Puts the check in front of that class's `forward`.

    hvdcpp may never see the model, and a hook for all modules would slow down every layer of every model.
    """
    plain_forward = nn.SyncBatchNorm.forward

    @functools.wraps(plain_forward)
    def forward(self: nn.SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            _warn_if_local()
        return plain_forward(self, *args, **kwargs)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
    on_shutdown(_reset)
