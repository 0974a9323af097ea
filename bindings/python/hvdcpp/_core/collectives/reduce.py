"""The reductions whose result goes to the root alone, or is divided among the members."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.ops import Average, Op, read_op
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import ASYNC, IN_PLACE, REDUCE, REDUCESCATTER, SINGLE, WAIT


class Reduce(Adapter[Array]):
    def reduce(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array | None:
        """Like `allreduce`, but only `root_rank` gets the result. It takes any `op` but `Adasum`.

        The other ranks get None, and ignore `out`.
        """

        def collective(inputs: Iterable[Any], outputs: Iterable[Array] | None) -> Any:
            return self._submit_reduce(
                WAIT, inputs, root_rank, name, op, prescale_factor, postscale_factor, process_set, outputs
            )

        outputs = [out] if out is not None and session().rank == root_rank else None
        result: Array | None = self.with_compression(compression, [tensor], outputs, collective)[0]
        return result

    def reduce_(
        self,
        tensor: Array,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Array:
        """Like `reduce`, but in place. It changes only the root's `tensor`; each rank gets its own back."""
        result: Array = self._submit_reduce(
            WAIT | IN_PLACE | SINGLE,
            tensor,
            root_rank,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
        )
        return result

    def reduce_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `reduce` and return a handle for `synchronize`."""
        handle: int = self._submit_reduce(
            ASYNC | SINGLE, tensor, root_rank, name, op, prescale_factor, postscale_factor, process_set, out
        )
        return handle

    def reduce_async_(
        self,
        tensor: Array,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `reduce_` and return a handle for `synchronize`."""
        handle: int = self._submit_reduce(
            ASYNC | IN_PLACE | SINGLE,
            tensor,
            root_rank,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
        )
        return handle

    def _submit_reduce(
        self,
        form: int,
        arrays: Any,
        root: int,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        out: Any = None,
    ) -> Any:
        if type(root) is Op:  # hvd.Sum would pass for rank 1.
            raise ValueError(
                "reduce: the second argument is `root_rank`, but it is an op. "
                "Pass the root's rank there, and the op by keyword, such as op=hvd.Sum."
            )
        return self.submit(
            form, REDUCE, arrays, name, process_set, read_op(op), prescale, postscale, out, root
        )

    def reducescatter(
        self,
        tensor: Any,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: Array | None = None,
    ) -> Array:
        """Combine `tensor` over the ranks with `Average` or `Sum`, and return this rank's rows.

        If the rows do not divide evenly, the first ranks get one more.
        """
        op = read_op(op)
        if compression is not NoneCompressor:
            outputs = None if out is None else [out]
            return self.grouped_reducescatter(
                [tensor], name, compression, op, process_set, prescale_factor, postscale_factor, out=outputs
            )[0]
        result: Array = self.submit(
            WAIT | SINGLE,
            REDUCESCATTER,
            tensor,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
            out,
        )
        return result

    def reducescatter_async(
        self,
        tensor: Any,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `reducescatter` and return a handle for `synchronize`."""
        op = read_op(op)
        handle: int = self.submit(
            ASYNC | SINGLE,
            REDUCESCATTER,
            tensor,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
            out,
        )
        return handle

    def grouped_reducescatter(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: Iterable[Array] | None = None,
    ) -> list[Array]:
        """`reducescatter` of several tensors as one operation."""
        op = read_op(op)
        return self.with_compression(
            compression,
            tensors,
            out,
            lambda inputs, outputs: self.submit(
                WAIT, REDUCESCATTER, inputs, name, process_set, op, prescale_factor, postscale_factor, outputs
            ),
        )

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: Iterable[Array] | None = None,
    ) -> int:
        """Start `grouped_reducescatter` and return one handle."""
        handle: int = self.submit(
            ASYNC,
            REDUCESCATTER,
            tensors,
            name,
            process_set,
            read_op(op),
            prescale_factor,
            postscale_factor,
            out,
        )
        return handle
