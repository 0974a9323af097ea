"""What an adapter supplies for its kind of array, and the one way in which every call reaches the runtime."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from hvdcpp._core.compression import Compressor, NoneCompressor, compressed
from hvdcpp._core.handles import handle_for
from hvdcpp._core.ops import Adasum, Sum
from hvdcpp._core.process_sets import ProcessSet, id_of
from hvdcpp._core.session import session
from hvdcpp._native import ALLREDUCE, SINGLE, WAIT

Array = TypeVar("Array")


def check_adasum(process_set: ProcessSet, on_gpu: bool) -> None:
    """Raises NotImplementedError, as Horovod does, where some ranks would count more than others."""
    session().check_adasum(id_of(process_set), on_gpu)


def has_repeats(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a zero stride makes several elements share their memory."""
    return 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides))


class Hold(Protocol):
    """For as long as it lives, it keeps the memory that an array had at submission from being freed."""

    def release(self) -> None:
        """The runtime is done with the memory, and the user may change the array again. It may come twice."""

    def check(self) -> None:
        """Raises ValueError if the array was changed too early, and the result is lost."""


class Adapter(abc.ABC, Generic[Array]):
    """The array functions, which an adapter defines, and `submit`, which uses them.

    The native module calls the array functions on the thread that submits or waits, with the GIL held. They
    are static because it calls them for every array. "Memory" is a DLPack capsule, or an object with the
    buffer protocol.
    """

    # A type of array, its `__dlpack_c_exchange_api__`, and a function that is true of an array whose memory
    # does not hold its values. Plain arrays of exactly that type then skip `export` and `adopt`.
    direct_access: tuple[type, object, Callable[[Array], bool]] | None = None

    def __init__(self) -> None:
        # In the order of ArrayFunction in native/pending.h.
        self._array_functions = (
            self.export, self.convert, self.move_beside, self.allocate, self.adopt, self.check_output,
            self.mark_written, self.copy_back, self.restore, self.hold, self.direct_access,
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
    def check_output(output: Any, like: Any) -> None:
        """Raises ValueError unless `output` can be overwritten with the result for the input `like`."""
        return

    @staticmethod
    def mark_written(arrays: Sequence[Array], /) -> None:
        """Tells the framework that the runtime has written into these arrays. Most need not be told."""
        return

    @staticmethod
    @abc.abstractmethod
    def copy_back(given: Array, converted: Array) -> None:
        """Overwrites `given` with a result that was made elsewhere, such as in what `convert` returned."""

    @staticmethod
    def move_beside(converted: Array, other: Array) -> Array:
        """What `convert` has returned, on the GPU of `other`."""
        return converted

    @staticmethod
    def restore(given: Any, result: Array) -> Any:
        """What the user gets for a new result in the shape of the input, if `given` was converted."""
        return result

    @staticmethod
    def hold(array: Array, in_place: bool) -> Hold | None:
        """Called for an array that the runtime will use after the call. None if its export is enough."""
        return None

    @abc.abstractmethod
    def describe(self, array: Array) -> str:
        """The dtype, the shape and the device, in words that are equal exactly if those are."""

    def is_on_gpu(self, array: object) -> bool:
        return False

    def splits_to_list(self, splits: Any) -> list[int]:
        try:
            return [operator.index(count) for count in splits]
        except TypeError:
            raise ValueError(f"splits must hold whole numbers of rows, but it is {splits!r}.") from None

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
        out: Any = None,
        root: int | None = 0,
        splits: Sequence[int] | None = None,
        tag: int = 0,
    ) -> Any:
        """Starts a collective. Every call from Python comes through here.

        `form` is WAIT to return the result or ASYNC to return a handle, with optional flags. IN_PLACE
        writes into the inputs. With SINGLE, `arrays`, `out` and the result are one array and not a list.
        TOLERATES_JOIN lets ranks in join() take part in an allgather, with no rows.
        INT8 has an all-reduce travel as int8 between hosts.
        WAIT_NEXT is a cheaper ASYNC, for a handle that is synchronized before any code of the user's runs.

        `root` is also the destination of a send, and the source of a receive, where None means any.
        """
        if kind == ALLREDUCE and op == Adasum:
            arrays = arrays if form & SINGLE else list(arrays)
            self.check_adasum(process_set, [arrays] if form & SINGLE else arrays)
        set_id = process_set.process_set_id  # A call of `id_of` would show in the time of a small collective.
        outcome = session().submit(
            self._array_functions, form, kind, arrays, name, id_of(process_set) if set_id is None else set_id,
            op, prescale, postscale, root, splits, out, tag,
        )  # fmt: skip
        return outcome if form & WAIT else handle_for(outcome)

    def with_compression(
        self,
        compression: Compressor,
        arrays: Iterable[Any],
        out: Iterable[Array] | None,
        collective: Callable[[Iterable[Any], Iterable[Array] | None], list[Any]],
    ) -> list[Any]:
        """`collective(arrays, out)` on compressed arrays. The decompressed results are copied into `out`."""
        if compression is NoneCompressor:
            return collective(arrays, out)
        if out is None:
            return compressed(compression, arrays, lambda inputs: collective(inputs, None))
        arrays, outputs = list(arrays), list(out)
        if len(outputs) != len(arrays):
            raise ValueError(
                f"out has {len(outputs)} tensors, but the group has {len(arrays)}. Pass one for each input."
            )
        for output, array in zip(outputs, arrays):
            self.check_output(output, array)
        self._copy_into(outputs, self.with_compression(compression, arrays, None, collective))
        return outputs

    def _copy_into(self, outputs: list[Array], results: list[Any]) -> None:
        pairs = [
            (output, self.convert(result, False, None, False)) for output, result in zip(outputs, results)
        ]
        for output, result in pairs:
            if self.describe(output) != self.describe(result):
                raise ValueError(
                    f"out is {self.describe(output)}, but the result is {self.describe(result)}. "
                    "Pass one that fits."
                )
        for output, result in pairs:
            self.copy_back(output, result)
