"""Lets all ranks act on what only some of them have found."""

from __future__ import annotations

from hvdcpp._core.buffers import collectives as buffers
from hvdcpp._core.ops import Max
from hvdcpp._core.process_sets import ProcessSet, global_process_set


def any_rank(flag: object, name: str | None = None, process_set: ProcessSet = global_process_set) -> bool:
    """Return whether `flag` is true on any rank of `process_set`. All of them call it, and get one answer.

    To skip a bad batch on all ranks, call it before `backward()`. A rank in `join()` counts as false.
    """
    holder = memoryview(bytearray([bool(flag)])).cast("?", ())
    buffers.allreduce_(holder, name=name, op=Max, process_set=process_set)
    return bool(holder.tolist())
