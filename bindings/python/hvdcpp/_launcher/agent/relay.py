"""Threads that carry a rank's standard streams over its link."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import selectors
import time
from typing import IO

from hvdcpp._launcher.agent.protocol import CHUNK_BYTES, STDERR, STDOUT, Channel
from hvdcpp._launcher.base.loop import start_thread


class OutputRelay:
    """In the agent: sends what the rank prints, then ends the connection."""

    def __init__(self, stdout: IO[bytes], stderr: IO[bytes], streams: Channel) -> None:
        self._streams = streams
        self._selector = selectors.DefaultSelector()
        self._selector.register(stdout, selectors.EVENT_READ, STDOUT)
        self._selector.register(stderr, selectors.EVENT_READ, STDERR)
        finished, writer = os.pipe()
        self._selector.register(finished, selectors.EVENT_READ, None)
        self._finisher = os.fdopen(writer, "wb")
        start_thread(self._run)

    def finish(self) -> None:
        """Stop once the pipes are empty. They may never close, as when ssh hands them to its master."""
        self._finisher.close()

    def _run(self) -> None:
        while pipes := [key for key, _ in self._selector.select() if key.data is not None]:
            for pipe in pipes:
                if chunk := os.read(pipe.fd, CHUNK_BYTES):
                    self._streams.send_frame(pipe.data, chunk)
                else:
                    self._selector.unregister(pipe.fd)
        self._streams.finish_sending()


def relay_input(streams: Channel, rank_stdin: IO[bytes]) -> None:
    """In the agent: feed the rank with what `send_input` sends."""

    def copy() -> None:
        with contextlib.suppress(OSError), rank_stdin:
            while frame := streams.receive_frame():
                rank_stdin.write(frame[1])
                rank_stdin.flush()

    start_thread(copy)


def send_input(streams: Channel) -> None:
    """In hvdrun: send its own standard input."""

    def copy() -> None:
        while chunk := _read_stdin(streams):
            streams.send_frame(0, chunk)
        streams.finish_sending()

    start_thread(copy)


def _read_stdin(streams: Channel) -> bytes:
    """Once the link is closed it reads nothing, since that input belongs to the ranks of the next restart."""
    while True:
        try:
            select.select([0], [], [])
            return os.read(0, CHUNK_BYTES) if streams.socket.fileno() >= 0 else b""
        except BlockingIOError:
            continue
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(0.2)  # The job is in the background, and can read again after `fg`.
