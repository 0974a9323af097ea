"""c10d's Work and its future, for a transfer of the runtime."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Union

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.futures import Future

from hvdcpp import _native
from hvdcpp._core.call_sites import line_of_caller
from hvdcpp.torch._distributed import ddp
from hvdcpp.torch._distributed.completion import call_when_done
from hvdcpp.torch._distributed.errors import at_line

if TYPE_CHECKING:
    from hvdcpp.torch._distributed.communicator import Communicator


def _finished_work() -> c10d.Work:
    future: Future[list[Tensor]] = Future()
    future.set_result([])
    return c10d._create_work_from_future(future)


# What every blocking call returns. It is native, so torch's wait for it runs no Python.
FINISHED = _finished_work()

# An older torch lets the Python half of a Work die while C++ holds the rest, which then waits for ever. This
# holds each such Work, with the number of waits that C++ has yet to make.
_held_for_cpp: dict[Work, int] = {}


@functools.cache
def _stream_for_futures(device: torch.device) -> torch.cuda.Stream:
    """Waits for collectives on behalf of their futures. The caller's stream goes on computing meanwhile."""
    return torch.cuda.Stream(device, priority=-1)


class FailedTransfer:
    """Stands for a transfer that could not start."""

    source = _native.ANY_SOURCE

    def __init__(self, error: Exception) -> None:
        self._error = copy.copy(error)  # A copy has no traceback, which would hold the tensors.

    def poll(self) -> bool:
        return True

    def wait(self, timeout: float = 0) -> None:
        raise copy.copy(self._error)


AnyTransfer = Union[_native.Transfer, FailedTransfer]


class Work(c10d.Work):
    """A call in flight. Whichever thread first finds it done runs `finish` and completes the future."""

    def __init__(
        self,
        communicator: Communicator,
        transfer: AnyTransfer,
        results: list[Any],
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._communicator, self._transfer = communicator, transfer
        self._results, self._finish = results, finish
        self._line = line_of_caller()
        self._lock = threading.Lock()
        self._is_settled = self._backward_raises = False
        self._error: Exception | None = None
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None
        if finish is not None:  # The outputs must be written even if nobody waits.
            self._settle_when_done(torch.cuda.current_stream)

    def hold_for_cpp(self, waits: int) -> None:
        """Keeps this alive until it has been waited for that often, or has given its future."""
        _held_for_cpp[self] = waits

    def wait(self, timeout: timedelta | None = None) -> bool:
        if _held_for_cpp:
            waits = _held_for_cpp.pop(self, 0)
            if waits > 1 and timeout is not None:  # C++ always passes a timeout.
                _held_for_cpp[self] = waits - 1
        try:
            self._transfer.wait(max(timeout.total_seconds(), 0) if timeout else 0)
        except (ValueError, _native.HorovodInternalError) as error:
            if not self._transfer.poll():  # Only this wait has timed out.
                raise self._at_line(error) from None
        self._settle()
        if self._error is not None:
            raise self._at_line(self._error)
        if self._future is not None:
            self._future.wait()  # Another thread may be just about to complete it.
        return True

    def is_completed(self) -> bool:
        if not self._transfer.poll():
            return False
        _held_for_cpp.pop(self, None)
        self._settle()
        if self._error is None:
            self._transfer.wait()  # On a GPU the work is only queued, and the caller may now use its result.
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._at_line(self._error) if self.is_completed() and self._error is not None else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors()

    def _tensors(self) -> list[Tensor]:
        return [tensor for part in self._results for tensor in (part if isinstance(part, list) else [part])]

    def source_rank(self) -> int:
        self.wait()
        return self._transfer.source

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        _held_for_cpp.pop(self, None)
        with self._lock:
            if self._future is not None:
                return self._future
            devices = {tensor.device for tensor in self._tensors() if not tensor.is_cpu}
            self._promise = Future(devices=list(devices))
            # To C++, an exception that Python has set looks like a value. That of a callback is an error.
            self._future = future = self._promise.then(lambda promise: promise.value())
        self._backward_raises = ddp.schedule_wait(sys._getframe().f_back, self.wait)
        if self._finish is None:  # Otherwise that is arranged already, on the caller's stream.
            self._settle_when_done(_stream_for_futures)
        return future

    def _settle_when_done(self, stream_of: Callable[[torch.device], torch.cuda.Stream]) -> None:
        """`stream_of` gives the stream that is to wait for CUDA tensors."""
        stream = next((stream_of(tensor.device) for tensor in self._tensors() if tensor.is_cuda), None)

        def settle() -> None:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                self._settle()

        if isinstance(self._transfer, FailedTransfer) or self._transfer.poll():
            settle()
        else:
            call_when_done(self._transfer, settle)

    def _settle(self) -> None:
        """The transfer must be done."""
        with self._lock:
            # A future takes its event from the current stream, which an earlier wait may not have concerned.
            if self._error is None and (not self._is_settled or self._promise is not None):
                try:
                    self._transfer.wait()
                    if self._finish is not None:
                        self._finish()
                except Exception as error:
                    self._error = error.with_traceback(None)
                self._is_settled, self._finish = True, None
            promise, self._promise = self._promise, None
        self._communicator.forget_finished(self._transfer)
        if promise is None:
            return
        if self._error is None or self._backward_raises:
            promise.set_result(self._results)
        else:
            promise.set_exception(self._at_line(self._error))

    def _at_line(self, error: Exception) -> Exception:
        return at_line(error, self._communicator.global_rank, self._line)
