"""Sends and receives. Those with the same sender, receiver, tag and process set match in their order."""

from __future__ import annotations

from typing import Any

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._native import ASYNC, IN_PLACE, RECEIVE, SEND, SINGLE, WAIT


class PointToPoint(Adapter[Array]):
    def send(
        self, tensor: Any, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Send `tensor` to the global rank `dest_rank`, and wait until its `recv` with this tag has taken it.

        Two ranks that send to each other must therefore use `send_async`, or take turns.
        """
        self.submit(WAIT | SINGLE, SEND, tensor, None, process_set, root=dest_rank, tag=tag)

    def send_async(
        self, tensor: Any, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `send` and return a handle for `synchronize`."""
        handle: int = self.submit(ASYNC | SINGLE, SEND, tensor, None, process_set, root=dest_rank, tag=tag)
        return handle

    def recv(
        self,
        tensor: Array,
        source_rank: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Fill `tensor` with what `source_rank` sends with this `tag`, and return the sender's rank.

        With `source_rank=None` it takes any sender. Ranks are global, in a process set too. The two tensors
        must have the same dtype and shape.
        """
        sender: int = self.submit(
            WAIT | IN_PLACE | SINGLE, RECEIVE, tensor, None, process_set, root=source_rank, tag=tag
        )
        return sender

    def recv_async(
        self,
        tensor: Array,
        source_rank: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `recv` and return a handle, for which `synchronize` gives the sender's rank."""
        handle: int = self.submit(
            ASYNC | IN_PLACE | SINGLE, RECEIVE, tensor, None, process_set, root=source_rank, tag=tag
        )
        return handle
