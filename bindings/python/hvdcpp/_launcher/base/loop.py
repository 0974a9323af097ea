"""A small event loop: threads, timers and signals all run their callbacks on the main thread."""

from __future__ import annotations

import contextlib
import functools
import queue
import sched
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Callable


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread that takes no signals, so that they always wake the main thread."""
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return thread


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
    def handling(self, signals: Iterable[int], callback: Callable[[int], object]) -> Iterator[None]:
        def handler(number: int, _frame: object) -> None:
            self.post(callback, number)

        previous = {number: signal.signal(number, handler) for number in signals}
        try:
            yield
        finally:
            for number, old_handler in previous.items():
                signal.signal(number, old_handler)
