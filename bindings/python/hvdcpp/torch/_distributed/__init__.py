"""The torch.distributed backend "hvdcpp".

`collectives` turns c10d's calls into those of a `communicator`, which holds the runtime's group. torch
reaches them through `backend`, or through `legacy` where Python cannot subclass c10d's Backend.
"""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

from hvdcpp.torch import _compat

NAME = "hvdcpp"
DEVICES = ("cpu", "cuda")


def can_subclass_backend() -> bool:
    """Whether c10d's Backend has a constructor for Python. It came together with the overridable methods."""
    backend = _compat.c10d_backend()
    # A torch that has renamed the class is newer than every one without the constructor.
    return backend is None or type(backend.__init__) is not type(object.__init__)


def _create_backend(options: Any, backend_options: object) -> Any:
    from hvdcpp.torch._distributed.creator import create_backend

    return create_backend(options, backend_options)


@functools.cache
def register() -> None:
    """Makes the backend's name known to torch. The backend itself is imported by the first group."""
    if not dist.is_available():
        return
    dist.Backend.register_backend(NAME, _create_backend, extended_api=True, devices=list(DEVICES))
    if not can_subclass_backend():
        from hvdcpp.torch._distributed.legacy import patches

        patches.install()
