"""Helpers that need no framework, where Horovod's scripts look for them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from hvdcpp._core import ccl_built, ddl_built, gloo_built, mpi_built, nccl_built

__all__ = ["ccl_built", "ddl_built", "env", "gloo_built", "mpi_built", "nccl_built"]


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Set environment variables for a `with` block, such as one around `init()`. None leaves one alone."""
    with contextlib.ExitStack() as undo:
        for name, value in variables.items():
            if value is not None:
                undo.callback(_restore, name, os.environ.get(name))
                os.environ[name] = value
        yield


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
