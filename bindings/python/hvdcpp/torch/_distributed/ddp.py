"""Has the thread that runs backward wait for the futures of DistributedDataParallel.

DDP waits for them in C++, where the runtime cannot see it. If the thread waits in the runtime first, it helps
to drive the collectives, and the deadlock check knows that the rank is blocked, and at which line.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from torch.distributed import GradBucket

from hvdcpp.torch import _compat

_ENTERS_ENGINE = "_engine_run_backward"
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."


def schedule_wait(caller: FrameType | None, wait: Callable[[], object]) -> bool:
    """`caller` has asked for a future. If it is DDP or a communication hook, `wait` is called in time.

    Returns whether backward() will raise the error of `wait`, so that the future need not.
    """
    module = caller.f_globals.get("__name__", "") if caller else ""
    if module == _HOOKS + "powerSGD_hook":
        # Its callbacks start collectives. On another thread they would race with those of the next bucket,
        # and the ranks would disagree on the order.
        _wait_quietly(wait)
        return False
    if not _compat.is_in_backward():
        return False
    stack = [frame for frame, _ in traceback.walk_stack(caller)] if caller else []
    passes = [depth for depth, frame in enumerate(stack) if frame.f_code.co_name == _ENTERS_ENGINE]
    if _is_autograds_thread(threading.get_native_id()):
        passes.append(len(stack))  # A GPU's pass runs on a thread that autograd has started.
    if len(passes) != 1:
        return False  # A nested pass, as in checkpointing, ends long before DDP needs the result.
    if passes == [0]:  # DDP's own C++ has asked.
        _compat.call_at_end_of_graph(functools.partial(_wait_and_raise_last, wait))
        return True
    if any(isinstance(value, GradBucket) for value in stack[passes[0] - 1].f_locals.values()):
        _compat.call_at_end_of_graph(functools.partial(_wait_quietly, wait))
    return False


@functools.cache
def _is_autograds_thread(_thread: int) -> bool:
    """Of the calling thread, whose id is the key of the cache."""
    return Path("/proc/thread-self/comm").read_text().startswith(_compat.AUTOGRAD_THREAD_PREFIX)


def _wait_and_raise_last(wait: Callable[[], object]) -> None:
    """A future's error would lose its type and gain a stack in its text. DDP must first end its step."""
    try:
        wait()
    except (ValueError, RuntimeError):
        _compat.call_at_end_of_graph(wait)


def _wait_quietly(wait: Callable[[], object]) -> None:
    with contextlib.suppress(
        ValueError, RuntimeError
    ):  # The hook gets it from the future, and may handle it.
        wait()
