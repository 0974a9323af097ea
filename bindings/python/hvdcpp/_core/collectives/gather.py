"""The calls that join the members' rows: on all of them, or on the root."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._native import ALLGATHER, ASYNC, GATHER, SINGLE, WAIT


class Gather(Adapter[Array]):
    def allgather(
        self,
        tensor: Any,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array:
        """Concatenate all ranks' tensors along dimension 0, and return the result on every rank.

        The tensors may differ in that dimension. A number or a scalar counts as one row.
        """
        result: Array = self.submit(WAIT | SINGLE, ALLGATHER, tensor, name, process_set, out=out)
        return result

    def allgather_async(
        self,
        tensor: Any,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `allgather` and return a handle for `synchronize`."""
        handle: int = self.submit(ASYNC | SINGLE, ALLGATHER, tensor, name, process_set, out=out)
        return handle

    def grouped_allgather(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Iterable[Array] | None = None,
    ) -> list[Array]:
        """`allgather` of several tensors as one operation."""
        results: list[Array] = self.submit(WAIT, ALLGATHER, tensors, name, process_set, out=out)
        return results

    def grouped_allgather_async(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Iterable[Array] | None = None,
    ) -> int:
        """Start `grouped_allgather` and return one handle."""
        handle: int = self.submit(ASYNC, ALLGATHER, tensors, name, process_set, out=out)
        return handle

    def gather(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array:
        """Like `allgather`, but only `root_rank` gets the result.

        The other ranks get a result with no rows, and ignore `out`.
        """
        result: Array = self.submit(WAIT | SINGLE, GATHER, tensor, name, process_set, out=out, root=root_rank)
        return result

    def gather_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `gather` and return a handle for `synchronize`."""
        handle: int = self.submit(ASYNC | SINGLE, GATHER, tensor, name, process_set, out=out, root=root_rank)
        return handle
