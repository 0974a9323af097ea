"""The all-reduce, in which every member gets the whole reduction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hvdcpp._core.collectives.base import Adapter, Array
from hvdcpp._core.compression import Compressor, NoneCompressor, is_int8
from hvdcpp._core.ops import Op, op_from
from hvdcpp._core.process_sets import ProcessSet, global_process_set
from hvdcpp._native import ALLREDUCE, ASYNC, IN_PLACE, INT8, SINGLE, WAIT


class Allreduce(Adapter[Array]):
    def allreduce(
        self,
        tensor: Any,
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> Array:
        """Return the reduction of `tensor` over the ranks; by default the average.

        Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`.
        """
        op = op_from(average, op)
        if compression is not NoneCompressor:
            outputs = None if out is None else [out]
            return self.grouped_allreduce(
                [tensor],
                None,
                name,
                compression,
                op,
                prescale_factor,
                postscale_factor,
                process_set,
                out=outputs,
            )[0]
        result: Array = self.submit(
            WAIT | SINGLE, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor, out
        )
        return result

    def allreduce_(
        self,
        tensor: Array,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Array:
        """Overwrite `tensor` with its reduction over the ranks, and return it."""
        if average is not None or type(op) is not Op:
            op = op_from(average, op)
        result: Array = self.submit(
            WAIT | IN_PLACE | SINGLE,
            ALLREDUCE,
            tensor,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return result

    def allreduce_async(
        self,
        tensor: Any,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Array | None = None,
    ) -> int:
        """Start `allreduce` and return a handle for `synchronize`."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC | SINGLE, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor, out
        )
        return handle

    def allreduce_async_(
        self,
        tensor: Array,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce_` and return a handle for `synchronize`."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC | IN_PLACE | SINGLE,
            ALLREDUCE,
            tensor,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )
        return handle

    def grouped_allreduce(
        self,
        tensors: Iterable[Any],
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Iterable[Array] | None = None,
    ) -> list[Array]:
        """`allreduce` of several tensors as one operation. They may differ in dtype."""
        op = op_from(average, op)
        form, compression = (WAIT | INT8, NoneCompressor) if is_int8(compression) else (WAIT, compression)
        return self.with_compression(
            compression,
            tensors,
            out,
            lambda inputs, outputs: self.submit(
                form, ALLREDUCE, inputs, name, process_set, op, prescale_factor, postscale_factor, outputs
            ),
        )

    def grouped_allreduce_(
        self,
        tensors: Iterable[Array],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[Array]:
        """`allreduce_` of several tensors as one operation."""
        op = op_from(average, op)
        results: list[Array] = self.submit(
            WAIT | IN_PLACE, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
        )
        return results

    def grouped_allreduce_async(
        self,
        tensors: Iterable[Any],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: Iterable[Array] | None = None,
    ) -> int:
        """Start `grouped_allreduce` and return one handle."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor, out
        )
        return handle

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[Array],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce_` and return one handle."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC | IN_PLACE, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
        )
        return handle
