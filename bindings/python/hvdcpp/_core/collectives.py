"""Every collective in its blocking, asynchronous, in-place and grouped forms, for any kind of array.

Ranks match calls by `name`; unnamed calls match by their order within the process set. Leave the arrays of
an asynchronous call alone until `synchronize` returns.
"""

from __future__ import annotations

import abc
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast, overload

from hvdcpp._core.compression import Compressor, NoneCompressor, compressed
from hvdcpp._core.handles import handle_for, with_finish
from hvdcpp._core.ops import Adasum, Average, Op, Sum, op_from, read_op
from hvdcpp._core.process_sets import ProcessSet, global_process_set, id_of
from hvdcpp._core.session import session
from hvdcpp._native import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    ASYNC,
    BROADCAST,
    IN_PLACE,
    REDUCESCATTER,
    SINGLE,
    WAIT,
)

Array = TypeVar("Array")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def publish(method: _Function, module: str) -> _Function:
    """A method of an adapter's `Collectives` as a plain function, which is named as one of `module`.

    Unlike a bound method, that can take attributes, become a method of another class, and be pickled by name.
    """

    @functools.wraps(method)
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    function.__module__, function.__qualname__ = module, method.__name__
    vars(function)["__signature__"] = inspect.signature(method)
    return cast(_Function, function)


def check_adasum(process_set: ProcessSet, on_gpu: bool) -> None:
    """Raises NotImplementedError, as Horovod does, where some ranks would count more than others."""
    session().check_adasum(id_of(process_set), on_gpu)


class Hold(Protocol):
    """For as long as it lives, it keeps the memory that an array had at submission from being freed."""

    def release(self) -> None:
        """The runtime is done with the memory, and the user may change the array again. It may come twice."""

    def check(self) -> None:
        """Raises ValueError if the array was changed too early, and the result is lost."""


class Collectives(abc.ABC, Generic[Array]):
    """An adapter subclasses this, defines the array functions, and passes the others to `publish`.

    The native module calls the array functions on the thread that submits or waits, with the GIL held. They
    are static because it calls them for every array. "Memory" is a DLPack capsule, or an object with the
    buffer protocol.
    """

    def __init__(self) -> None:
        # In the order of ArrayFunction in native/submit.cpp.
        self._array_functions = (
            self.export, self.convert, self.allocate, self.adopt, self.mark_written, self.copy_back,
            self.restore, self.hold,
        )  # fmt: skip

    @staticmethod
    @abc.abstractmethod
    def export(array: Any, reduces: bool) -> Any:
        """The memory of `array`, with no copy; or None to have `convert` called first.

        `reduces` says whether the runtime will compute with the elements, or only move them.
        """

    @staticmethod
    @abc.abstractmethod
    def convert(given: Any, in_place: bool, op: int | None, is_scaled: bool) -> Array:
        """An array that can be exported in place of `given`. Raises ValueError if there is none.

        It is also called for a buffer whose elements are misaligned or byte-swapped. `op` is None unless the
        call reduces, and `is_scaled` says whether it has a scale factor.
        """

    @staticmethod
    @abc.abstractmethod
    def allocate(like: Array) -> tuple[Array, Any]:
        """A new array with the dtype, shape and device of `like`, and its memory."""

    @staticmethod
    @abc.abstractmethod
    def adopt(memory: Any, like: Array) -> Array:
        """The array over memory that the runtime has made as the result for the input `like`."""

    @staticmethod
    def mark_written(arrays: Sequence[Array], /) -> None:
        """Tells the framework that the runtime has written into these arrays. Most need not be told."""
        return

    @staticmethod
    @abc.abstractmethod
    def copy_back(given: Array, converted: Array) -> None:
        """Ends an in-place call that has worked on what `convert` returned."""

    @staticmethod
    def restore(given: Any, result: Array) -> Any:
        """What the user gets for the new result of an all-reduce or a broadcast, if `given` was converted."""
        return result

    @staticmethod
    def hold(array: Array, in_place: bool) -> Hold | None:
        """Called for an input that the runtime will use after the call. None if its export is enough."""
        return None

    def is_on_gpu(self, array: object) -> bool:
        return False

    def splits_to_list(self, splits: Any) -> list[int]:
        try:
            return [operator.index(count) for count in splits]
        except TypeError:
            raise ValueError(
                f"alltoall: splits must hold whole numbers of rows, but it is {splits!r}."
            ) from None

    @abc.abstractmethod
    def splits_from_list(self, counts: list[int], splits: object) -> Array:
        """The received splits of an alltoall that was given `splits`, as the user gets them."""

    def check_adasum(self, process_set: ProcessSet, arrays: Iterable[object]) -> None:
        check_adasum(process_set, any(map(self.is_on_gpu, arrays)))

    def submit(
        self,
        form: int,
        kind: int,
        arrays: Any,
        name: str | None,
        process_set: ProcessSet,
        op: int = Sum,
        prescale: float = 1.0,
        postscale: float = 1.0,
        root: int = 0,
        splits: Sequence[int] | None = None,
        tolerates_join: bool = False,
    ) -> Any:
        """Starts a collective. Every call from Python comes through here.

        `form` is WAIT to return the result or ASYNC to return a handle, with two optional flags. IN_PLACE
        writes into the inputs. With SINGLE, `arrays` and the result are one array and not a list.
        WAIT_NEXT is a cheaper ASYNC, for a handle that is synchronized before any code of the user's runs.
        """
        if op == Adasum and kind == ALLREDUCE:
            arrays = arrays if form & SINGLE else list(arrays)
            self.check_adasum(process_set, [arrays] if form & SINGLE else arrays)
        set_id = process_set.process_set_id  # A call of `id_of` would show in the time of a small collective.
        outcome = session().submit(
            self._array_functions, form, kind, arrays, name, id_of(process_set) if set_id is None else set_id,
            op, prescale, postscale, root, splits, tolerates_join,
        )  # fmt: skip
        return outcome if form & WAIT else handle_for(outcome)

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
    ) -> Array:
        """Return the reduction of `tensor` over the ranks; by default the average.

        Each rank's input is multiplied by `prescale_factor`, and the result by `postscale_factor`.
        """
        op = op_from(average, op)
        tensor, context = compression.compress(tensor)
        reduced = self.submit(
            WAIT | SINGLE, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor
        )
        result: Array = compression.decompress(reduced, context)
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
    ) -> int:
        """Start `allreduce` and return a handle for `synchronize`."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC | SINGLE, ALLREDUCE, tensor, name, process_set, op, prescale_factor, postscale_factor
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
    ) -> list[Array]:
        """`allreduce` of several tensors as one operation. They may differ in dtype."""
        op = op_from(average, op)
        return compressed(
            compression,
            tensors,
            lambda inputs: self.submit(
                WAIT, ALLREDUCE, inputs, name, process_set, op, prescale_factor, postscale_factor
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
    ) -> int:
        """Start `grouped_allreduce` and return one handle."""
        op = op_from(average, op)
        handle: int = self.submit(
            ASYNC, ALLREDUCE, tensors, name, process_set, op, prescale_factor, postscale_factor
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

    def broadcast(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Array:
        """Return the root's `tensor`. `root_rank` is a global rank, in a process set too."""
        result: Array = self.submit(WAIT | SINGLE, BROADCAST, tensor, name, process_set, root=root_rank)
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
    ) -> int:
        """Start `broadcast` and return a handle for `synchronize`."""
        handle: int = self.submit(ASYNC | SINGLE, BROADCAST, tensor, name, process_set, root=root_rank)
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

    def allgather(
        self, tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Array:
        """Join the ranks' tensors along dimension 0, in which they may differ. A scalar is one row."""
        result: Array = self.submit(WAIT | SINGLE, ALLGATHER, tensor, name, process_set)
        return result

    def allgather_async(
        self, tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather` and return a handle for `synchronize`."""
        handle: int = self.submit(ASYNC | SINGLE, ALLGATHER, tensor, name, process_set)
        return handle

    def grouped_allgather(
        self, tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> list[Array]:
        """`allgather` of several tensors as one operation."""
        results: list[Array] = self.submit(WAIT, ALLGATHER, tensors, name, process_set)
        return results

    def grouped_allgather_async(
        self, tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `grouped_allgather` and return one handle."""
        handle: int = self.submit(ASYNC, ALLGATHER, tensors, name, process_set)
        return handle

    def reducescatter(
        self,
        tensor: Any,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> Array:
        """Return this rank's rows of the Average or Sum. The first ranks get any rows that are left over."""
        op = read_op(op)
        tensor, context = compression.compress(tensor)
        reduced = self.submit(
            WAIT | SINGLE, REDUCESCATTER, tensor, name, process_set, op, prescale_factor, postscale_factor
        )
        result: Array = compression.decompress(reduced, context)
        return result

    def reducescatter_async(
        self,
        tensor: Any,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter` and return a handle for `synchronize`."""
        handle: int = self.submit(
            ASYNC | SINGLE,
            REDUCESCATTER,
            tensor,
            name,
            process_set,
            read_op(op),
            prescale_factor,
            postscale_factor,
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
    ) -> list[Array]:
        """`reducescatter` of several tensors as one operation."""
        op = read_op(op)
        return compressed(
            compression,
            tensors,
            lambda inputs: self.submit(
                WAIT, REDUCESCATTER, inputs, name, process_set, op, prescale_factor, postscale_factor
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
    ) -> int:
        """Start `grouped_reducescatter` and return one handle."""
        handle: int = self.submit(
            ASYNC, REDUCESCATTER, tensors, name, process_set, read_op(op), prescale_factor, postscale_factor
        )
        return handle

    @overload
    def alltoall(
        self, tensor: Any, splits: None = None, name: str | None = None, process_set: ProcessSet = ...
    ) -> Array: ...

    @overload
    def alltoall(
        self, tensor: Any, splits: Iterable[Any], name: str | None = None, process_set: ProcessSet = ...
    ) -> tuple[Array, Array]: ...

    def alltoall(
        self,
        tensor: Any,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Array | tuple[Array, Array]:
        """Send `splits[m]` rows to member m, or equal parts, and join what arrives.

        With `splits`, it also returns how many rows came from each member.
        """
        counts = None if splits is None else self.splits_to_list(splits)
        output: Array
        output, received = self.submit(WAIT | SINGLE, ALLTOALL, tensor, name, process_set, splits=counts)
        return output if splits is None else (output, self.splits_from_list(received, splits))

    def alltoall_async(
        self,
        tensor: Any,
        splits: Iterable[Any] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall`. `synchronize` gives the output and the received splits, even with no `splits`."""
        counts = None if splits is None else self.splits_to_list(splits)
        handle = self.submit(ASYNC | SINGLE, ALLTOALL, tensor, name, process_set, splits=counts)
        return with_finish(handle, lambda result: (result[0], self.splits_from_list(result[1], splits)))
