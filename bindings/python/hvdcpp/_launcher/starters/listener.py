"""The TCP port on which agents reach hvdrun while a job starts."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
import time
from typing import Callable

from hvdcpp._launcher.agent.protocol import Channel, Link, channel_count
from hvdcpp._launcher.starters import handshake
from hvdcpp._launcher.supervision.loop import start_thread


class Listener:
    def __init__(self, address: str, size: int) -> None:
        self.secret = os.urandom(32).hex()
        self._socket = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self.port: int = self._socket.getsockname()[1]
        self._lock = threading.Lock()
        self._awaited = set(range(size))
        self._channels: dict[int, dict[int, Channel]] = {}

    def start(self, on_link: Callable[[int, Link], None]) -> None:
        """Call `on_link`, on other threads, for each rank. The port closes after the last."""
        start_thread(self._accept, on_link)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self, on_link: Callable[[int, Link], None]) -> None:
        with self._socket:
            while True:
                try:
                    start_thread(self._admit, self._socket.accept()[0], on_link)
                except OSError as error:
                    if error.errno == errno.EINVAL:  # Closed.
                        return
                    time.sleep(0.1)  # Out of descriptors until idle strangers time out.

    def _admit(self, connection: socket.socket, on_link: Callable[[int, Link], None]) -> None:
        try:
            rank, purpose = handshake.admit(connection, self.secret)
        except OSError:
            connection.close()
            return
        with self._lock:
            if rank not in self._awaited:
                connection.close()
                return
            channels = self._channels.setdefault(rank, {})
            channels[purpose] = Channel(connection)
            if len(channels) == channel_count(rank):
                self._awaited.remove(rank)
                on_link(rank, Link(*(channel for _, channel in sorted(channels.items()))))
            if not self._awaited:
                self.close()
