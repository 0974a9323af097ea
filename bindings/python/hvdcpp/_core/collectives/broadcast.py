"""The broadcast, in which every member gets the root's array."""

from __future__ import annotations

from typing import Any

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._native import ASYNC, BROADCAST, IN_PLACE, SINGLE, WAIT


class Broadcast(Adapter[Array]):
    def broadcast(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array:
        """Return the root's `tensor`. `root_rank` is a global rank, in a process set too."""
        result: Array = self.submit(
            WAIT | SINGLE, BROADCAST, tensor, name, process_set, out=out, root=root_rank
        )
        return result

    def broadcast_(
        self,
        tensor: Array,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Array:
        """Overwrite `tensor` with the root's, and return it."""
        result: Array = self.submit(
            WAIT | IN_PLACE | SINGLE, BROADCAST, tensor, name, process_set, root=root_rank
        )
        return result

    def broadcast_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `broadcast` and return a handle for `synchronize`."""
        handle: int = self.submit(
            ASYNC | SINGLE, BROADCAST, tensor, name, process_set, out=out, root=root_rank
        )
        return handle

    def broadcast_async_(
        self,
        tensor: Array,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast_` and return a handle for `synchronize`."""
        handle: int = self.submit(
            ASYNC | IN_PLACE | SINGLE, BROADCAST, tensor, name, process_set, root=root_rank
        )
        return handle
