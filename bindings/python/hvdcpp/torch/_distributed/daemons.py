"""Lets daemon threads that are in a call at exit, such as a listener in `recv`, get out of it.

The runtime's end fails their calls. A thread that came back through torch's C++ while Python finalises would
abort the process.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import sys
import threading
import time
import traceback

from hvdcpp.torch._distributed.completion import THREAD_NAME

_CALLING_MODULES = ("torch.distributed.distributed_c10d", "hvdcpp.torch._distributed.work")
_SECONDS_TO_LEAVE = 2.0

_callers: set[threading.Thread] = set()


@functools.cache
def wait_at_exit(pid: int) -> None:
    """`pid` makes this once for each process. The negative priority puts the wait after the runtime's end."""
    multiprocessing.util.Finalize(None, _join_callers, exitpriority=-1)


def note_callers() -> None:
    """Notes the daemon threads that are in a call now."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread.daemon and thread is not threading.current_thread() and thread.ident in frames:
            stack = traceback.walk_stack(frames[thread.ident])
            if any(frame.f_globals.get("__name__") in _CALLING_MODULES for frame, _ in stack):
                _callers.add(thread)


def _join_callers() -> None:
    note_callers()
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for thread in _callers:
        if thread.name != THREAD_NAME:  # `completion` stops its own.
            thread.join(max(deadline - time.monotonic(), 0))
