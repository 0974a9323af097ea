"""Lets a rank send values to the `callbacks` of the call that it runs in."""

from __future__ import annotations

import warnings
from typing import Any

__all__ = ["configure", "log"]

_queue: Any = None


def configure(queue: Any) -> None:
    """From now on `log` calls `queue.put`. An executor does this for its ranks."""
    global _queue
    _queue = queue


def log(info_dict: Any) -> None:
    """Pass a value that pickles to each callback, on the driver."""
    if _queue is None:
        warnings.warn("ray_logger.log has no effect outside an executor's run or execute.", stacklevel=2)
    else:
        _queue.put(info_dict)
