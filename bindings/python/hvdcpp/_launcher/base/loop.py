"""A small event loop: threads, timers and signals all run their callbacks on the main thread."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import sched
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Callable

_STACK_BYTES = 512 << 10
_M_ARENA_MAX = -8


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread that takes no signals, so that they always wake the main thread.

    Raises MemoryError if the system refuses.
    """
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    except RuntimeError as error:
        raise MemoryError("cannot start a thread") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return thread


def keep_threads_small() -> None:
    """By default each thread reserves 72 MiB for its stack and its heap, which count against `ulimit -v`."""
    threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(AttributeError):  # Only glibc has such heaps.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class Loop:
    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._timers = sched.scheduler()

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        """Safe from any thread and from a signal handler."""
        self._callbacks.put(functools.partial(callback, *arguments))

    def call_later(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        self._timers.enter(seconds, 0, self.post, (callback, *arguments))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            try:
                callback = self._callbacks.get(timeout=self._timers.run(blocking=False))
            except queue.Empty:
                continue
            callback()

    def run_pending(self) -> None:
        self.run_until(self._callbacks.empty)

    @contextlib.contextmanager
    def raising_memory_errors(self) -> Iterator[None]:
        """Raise a thread's MemoryError in the loop, which would otherwise wait for that thread for ever."""

        def fail() -> None:
            raise MemoryError

        def hook(failure: threading.ExceptHookArgs) -> None:
            if issubclass(failure.exc_type, MemoryError):
                self.post(fail)
            else:
                previous(failure)

        previous, threading.excepthook = threading.excepthook, hook
        restored: Callable[[threading.ExceptHookArgs], object] = previous
        try:
            yield
        except MemoryError:
            # Other threads may yet run out too, and their tracebacks would bury the message.
            restored = hook
            raise
        finally:
            threading.excepthook = restored

    @contextlib.contextmanager
    def handling(self, signals: Iterable[int], callback: Callable[[int], object]) -> Iterator[None]:
        def handler(number: int, _frame: object) -> None:
            self.post(callback, number)

        previous = {number: signal.signal(number, handler) for number in signals}
        try:
            yield
        finally:
            for number, old_handler in previous.items():
                signal.signal(number, old_handler)
