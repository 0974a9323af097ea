"""Has the thread that runs backward wait for the futures of DistributedDataParallel.

DDP waits for them in C++, where the runtime cannot see it. If the thread waits in the runtime first, it helps
to drive the collectives, and the deadlock check knows that the rank is blocked, and at which line.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from types import FrameType

from hvdcpp.torch import _compat

_ENTERS_ENGINE = "_engine_run_backward"
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."


def schedule_wait(caller: FrameType | None, wait: Callable[[], None]) -> None:
    """`caller` has asked for a future. If it is DDP or one of torch's hooks, `wait` is called in time."""
    if caller is None:
        return
    module = caller.f_globals.get("__name__", "")
    if module == _HOOKS + "powerSGD_hook":
        # Its callbacks start collectives. On another thread they would race with those of the next bucket,
        # and the ranks would disagree on the order.
        wait()
    elif module == _HOOKS + "default_hooks" or caller.f_code.co_name == _ENTERS_ENGINE:
        passes = sum(frame.f_code.co_name == _ENTERS_ENGINE for frame, _ in traceback.walk_stack(caller))
        # A nested pass, as in checkpointing, ends long before DDP needs the result.
        if passes == 1 and _compat.is_in_backward():
            _compat.call_at_end_of_graph(wait)
