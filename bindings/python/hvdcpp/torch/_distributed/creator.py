"""What torch calls, on the members alone, to make a process group."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from torch.distributed import Backend, distributed_c10d

from hvdcpp.torch._distributed import NAME, can_subclass_backend, start
from hvdcpp.torch._distributed.communicator import Communicator
from hvdcpp.torch._distributed.dynamo import hide_from_dynamo


def create_backend(options: Any, backend_options: object) -> Any:
    """The creator for torch's extended API. It blocks until all members have called it."""
    communicator = _connect(options)
    _skip_flight_recorder()
    return _backend_class()(communicator)


@functools.cache
def _backend_class() -> Callable[[Communicator], object]:
    chosen: Callable[[Communicator], object]
    if can_subclass_backend():
        from hvdcpp.torch._distributed.backend import HvdcppBackend as chosen
    else:
        from hvdcpp.torch._distributed.legacy.process_group import HvdcppProcessGroup as chosen
    hide_from_dynamo()
    return chosen


def _connect(options: Any) -> Communicator:
    ranks, rank, timeout = options.global_ranks_in_group, options.group_rank, options.timeout
    if not ranks:  # This is the default group.
        ranks = list(range(options.group_size))
        world = start.join_world(options.store, rank, len(ranks), timeout)
    elif (default_world := start.current_world()) is not None:
        return Communicator(default_world, options.group_id, ranks, rank, timeout, owns_world=False)
    else:
        is_whole_world = len(ranks) == distributed_c10d.get_world_size()
        world = start.join_group(options.store, rank, ranks, timeout, is_whole_world=is_whole_world)
    try:
        return Communicator(world, options.group_id, ranks, rank, timeout, owns_world=True)
    except BaseException:
        world.close()
        raise


def _skip_flight_recorder() -> None:
    """It would double the cost of a small call, so it runs only for those who have asked for it."""
    skipped = getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", None)
    if skipped is None or os.environ.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}:
        return
    skipped.add(NAME)
    gloo = Backend._plugins.get("GLOO")
    if gloo is not None and gloo.creator_fn.__module__.startswith("hvdcpp."):
        skipped.add("gloo")
