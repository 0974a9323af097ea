"""Threads that complete the futures of finished transfers, and so run the futures' callbacks.

A callback may wait for another future. So a thread that takes a transfer first makes sure that another thread
is there to take the next one.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable

from hvdcpp import _native
from hvdcpp._core import call_sites

THREAD_NAME = "hvdcpp-futures"
_MOST_IDLE_THREADS = 4
_SECONDS_TO_STOP = 5.0


class _Completers:
    def __init__(self) -> None:
        self._queue = _native.CompletionQueue()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._tokens = itertools.count()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._lock = threading.Lock()
        with self._lock:
            self._add_thread()
        # A thread that comes back from native code while Python finalises would abort the process. The
        # negative priority puts this after the runtime's end, which frees the callbacks that wait.
        multiprocessing.util.Finalize(None, self._stop, exitpriority=-1)

    def watch(self, transfer: _native.Transfer, callback: Callable[[], None]) -> None:
        token = next(self._tokens)
        self._callbacks[token] = callback
        self._queue.watch(transfer, token)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        thread.start()
        self._threads.add(thread)
        self._idle += 1

    def _serve(self) -> None:
        while (token := self._queue.take()) is not None:
            with self._lock:
                self._idle -= 1
                if self._idle == 0:
                    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
                        self._add_thread()
            with call_sites.at_work():
                self._callbacks.pop(token)()
            with self._lock:
                if self._idle >= _MOST_IDLE_THREADS:
                    self._threads.discard(threading.current_thread())
                    return
                self._idle += 1

    def _stop(self) -> None:
        self._queue.close()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))


_completers: _Completers | None = None
_lock = threading.Lock()


def call_when_done(transfer: _native.Transfer, callback: Callable[[], None]) -> None:
    """Has `callback` called on another thread once the transfer has succeeded or failed. It may block."""
    global _completers
    with _lock:
        if _completers is None:
            _completers = _Completers()
    _completers.watch(transfer, callback)


def _forget_threads() -> None:
    global _completers, _lock
    _completers, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_threads)
