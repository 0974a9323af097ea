"""The calls that send each member rows of its own: from the root, or from all members."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.handles import with_finish
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import ALLTOALL, ASYNC, SCATTER, SINGLE, WAIT


class Scatter(Adapter[Array]):
    def scatter(
        self,
        tensor: Any,
        root_rank: int,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array:
        """Return this rank's rows of the root's `tensor`: `splits[m]` of them for member m.

        With no `splits`, the rows are divided evenly, and the first ranks get any that are left over.

        On the other ranks, `tensor` only gives the dtype and the shape of a row, and `splits` is ignored.
        With `out`, they may pass None for `tensor`.
        """
        result: Array = self._submit_scatter(WAIT, tensor, root_rank, splits, name, process_set, out)
        return result

    def scatter_async(
        self,
        tensor: Any,
        root_rank: int,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `scatter` and return a handle for `synchronize`."""
        handle: int = self._submit_scatter(ASYNC, tensor, root_rank, splits, name, process_set, out)
        return handle

    def _submit_scatter(
        self,
        form: int,
        tensor: Any,
        root: int,
        splits: Iterable[Any] | None,
        name: str | None,
        process_set: ProcessSet,
        out: Array | None,
    ) -> Any:
        is_root = session().rank == root
        if tensor is None:
            if is_root or out is None:
                raise ValueError(
                    "scatter: tensor is None. The root passes the rows to send. The other ranks pass out=, "
                    "or a tensor of any length with the root's dtype and trailing dimensions."
                )
            tensor = out
        counts = self.splits_to_list(splits) if is_root and splits is not None else None
        return self.submit(
            form | SINGLE, SCATTER, tensor, name, process_set, out=out, root=root, splits=counts
        )

    @overload
    def alltoall(
        self,
        tensor: Any,
        splits: None = None,
        name: str | None = None,
        process_set: ProcessSet = ...,
        *,
        out: Array | None = None,
    ) -> Array: ...

    @overload
    def alltoall(
        self,
        tensor: Any,
        splits: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = ...,
        *,
        out: Array | None = None,
    ) -> tuple[Array, Array]: ...

    def alltoall(
        self,
        tensor: Any,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array | tuple[Array, Array]:
        """Send each rank its own rows of `tensor`, and return the rows that arrive, in rank order.

        Member m of `process_set` gets `splits[m]` rows, or an equal part if there are no `splits`. With
        `splits`, it returns `(output, received_splits)`, where the second says how many rows came from each
        member.
        """
        counts = None if splits is None else self.splits_to_list(splits)
        output: Array
        output, received = self.submit(
            WAIT | SINGLE, ALLTOALL, tensor, name, process_set, out=out, splits=counts
        )
        return output if splits is None else (output, self.splits_from_list(received, splits))

    def alltoall_async(
        self,
        tensor: Any,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `alltoall`. `synchronize` then gives `(output, received_splits)`, even with no `splits`."""
        counts = None if splits is None else self.splits_to_list(splits)
        handle = self.submit(ASYNC | SINGLE, ALLTOALL, tensor, name, process_set, out=out, splits=counts)
        return with_finish(handle, lambda result: (result[0], self.splits_from_list(result[1], splits)))
