"""How the agents that mpirun starts connect to hvdrun, which listens on a TCP port until all have come."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import threading
import time
from typing import Callable

from hvdcpp._launcher.agent.protocol import Channel, Link, channel_count
from hvdcpp._launcher.base import handshake
from hvdcpp._launcher.base.loop import start_thread

_CONNECT_SECONDS = 5


class Listener:
    """hvdrun's side. It admits only connections that know `secret`."""

    def __init__(self, address: str, size: int) -> None:
        self.secret = os.urandom(32).hex()
        self._socket = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self.port: int = self._socket.getsockname()[1]
        self._lock = threading.Lock()
        self._awaited = set(range(size))
        self._channels: dict[int, dict[int, Channel]] = {}

    def start(self, on_link: Callable[[int, Link], object]) -> None:
        """Call `on_link`, on other threads, for each rank. The port closes after the last."""
        start_thread(self._accept, on_link)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self, on_link: Callable[[int, Link], object]) -> None:
        with self._socket:
            while True:
                try:
                    start_thread(self._admit, self._socket.accept()[0], on_link)
                except OSError as error:
                    if error.errno == errno.EINVAL:  # `close` has been called.
                        return
                    time.sleep(0.1)  # No descriptor is free until some silent connections time out.

    def _admit(self, connection: socket.socket, on_link: Callable[[int, Link], object]) -> None:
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


def connect(rank_variable: str, port: str, *addresses: str) -> Link:
    """The agent's side. Ends the process if hvdrun answers at none of the addresses."""
    secret = os.environ.pop(handshake.SECRET_VARIABLE)
    rank = int(os.environ[rank_variable])

    def open_channel(address: str, purpose: int) -> Channel:
        connection = socket.create_connection((address, int(port)), _CONNECT_SECONDS)
        handshake.greet(connection, secret, rank, purpose)
        return Channel(connection)

    problems = []
    for address in addresses:
        try:
            return Link(*(open_channel(address, purpose) for purpose in range(channel_count(rank))))
        except OSError as error:
            problems.append(f"{address}:{port}: {error}")
    sys.exit(f"rank {rank} on {socket.gethostname()} cannot reach hvdrun at {'; '.join(problems)}")
