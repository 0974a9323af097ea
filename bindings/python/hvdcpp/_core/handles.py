"""The handles of asynchronous calls. They are plain ints, from one table that all adapters share."""

from __future__ import annotations

import datetime
import itertools
import numbers
from collections.abc import Callable
from typing import Any

from hvdcpp import _native
from hvdcpp._core.lifecycle import on_shutdown

# In seconds. A longer timeout, such as infinity, would overflow the runtime's clock.
_LONGEST_TIMEOUT = 1e9

_pending: dict[int, _native.Pending] = {}
_finishes: dict[int, Callable[[Any], Any]] = {}
_numbers = itertools.count(1)
on_shutdown(_pending.clear)
on_shutdown(_finishes.clear)


def handle_for(pending: _native.Pending) -> int:
    handle = next(_numbers)
    _pending[handle] = pending
    return handle


def with_finish(handle: int, finish: Callable[[Any], Any]) -> int:
    """Has `synchronize` pass the result through `finish`. Returns the handle."""
    _finishes[handle] = finish
    return handle


def poll(handle: int) -> bool:
    """Return whether the asynchronous call of `handle` has finished. It never blocks.

    If it returns True, `synchronize` returns at once.
    """
    pending = _pending.get(handle)
    return pending is None or pending.poll()


def _seconds_in(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, numbers.Real) and not isinstance(seconds, bool) and float(seconds) >= 0:
        return min(float(seconds), _LONGEST_TIMEOUT)
    raise ValueError(f"timeout is {timeout!r}. Pass 0 or more seconds, a timedelta, or None for no limit.")


def synchronize(handle: int, timeout: float | datetime.timedelta | None = None) -> Any:
    """Wait for the asynchronous call that returned `handle`, and return its result.

    It returns None if the handle is unknown or has been synchronized already. With CUDA tensors, the current
    stream waits for the GPU's work, and the host does not.

    `timeout` is a number of seconds or a `timedelta`. When it has passed, `HorovodTimeoutError` is raised.
    The call then stays pending, and you can wait for the same handle again.
    """
    seconds = None if timeout is None else _seconds_in(timeout)
    pending = _pending.get(handle)
    if pending is None:
        return None
    try:
        result = pending.wait() if seconds is None else pending.wait_for(seconds)
    except _native.HorovodTimeoutError:
        raise
    except (_native.HorovodInternalError, ValueError):
        # A failure spends the handle. An interrupt does not, so that the caller can wait again.
        _pending.pop(handle, None)
        _finishes.pop(handle, None)
        raise
    _pending.pop(handle, None)
    # The result is None if another thread has taken it meanwhile.
    if result is not None and handle in _finishes:
        return _finishes.pop(handle)(result)
    return result
