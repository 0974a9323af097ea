"""Writes hvdrun's output on threads of its own, since a write to a paused pager cannot be taken back."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import threading
import time
from typing import Callable

from hvdcpp._launcher.base.loop import start_thread

# A reader that has taken nothing for this long counts as blocked, and not as slow.
BLOCKED_SECONDS = 3.0
_CHECK_SECONDS = 0.05
_STDERR = 2


class _Write:
    def __init__(self, fd: int, data: bytes) -> None:
        self.fd = fd
        self.data = data
        self.error: OSError | None = None
        self.done = threading.Event()


class Writer:
    """The thread that writes to one file, pipe or terminal."""

    def __init__(self) -> None:
        self._writes: queue.SimpleQueue[_Write] = queue.SimpleQueue()
        self._waiting_since: float | None = None
        start_thread(self._run)

    def is_blocked(self) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() > since + BLOCKED_SECONDS

    def write(self, fd: int, data: bytes, gives_up: Callable[[], bool]) -> bool:
        """Wait until `data` is written, or return False once `gives_up` says so. Raises OSError.

        The data then stays queued, and is written if the reader comes back in time.
        """
        write = _Write(fd, data)
        self._writes.put(write)
        while not write.done.wait(_CHECK_SECONDS):
            if gives_up():
                return False
        if write.error:
            raise write.error
        return True

    def _run(self) -> None:
        while True:
            write = self._writes.get()
            try:
                self._write_all(write.fd, memoryview(write.data))
            except OSError as error:
                write.error = error
            self._waiting_since = None
            write.done.set()

    def _write_all(self, fd: int, rest: memoryview) -> None:
        while rest:
            self._waiting_since = time.monotonic()
            try:
                # Small pieces show the progress of a slow reader.
                rest = rest[os.write(fd, rest[: select.PIPE_BUF]) :]
            except BlockingIOError:
                select.select([], [fd], [])


_writers: dict[tuple[int, int], Writer] = {}
_writers_lock = threading.Lock()


def writer_for(fd: int) -> Writer:
    """Descriptors of the same file share a writer, which keeps their output in order."""
    status = os.fstat(fd)
    with _writers_lock:
        if (file := (status.st_dev, status.st_ino)) not in _writers:
            _writers[file] = Writer()
        return _writers[file]


def notify(message: str) -> None:
    """Like `say`, for use while a job runs: a blocked or closed stderr does not hold it up."""
    writer = writer_for(_STDERR)
    with contextlib.suppress(OSError):
        writer.write(_STDERR, f"hvdrun: {message}\n".encode(errors="backslashreplace"), writer.is_blocked)
