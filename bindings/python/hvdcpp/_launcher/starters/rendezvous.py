"""How the agents that mpirun starts connect to hvdrun, which listens on a TCP port until all have come."""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
from typing import Callable

from hvdcpp._launcher.agent.protocol import Channel, Link, channel_count
from hvdcpp._launcher.base import handshake
from hvdcpp._launcher.base.server import Server

_CONNECT_SECONDS = 5


class Listener:
    """hvdrun's side. It admits only connections that know `secret`, which by default is a new one."""

    def __init__(self, address: str, size: int, secret: str | None = None) -> None:
        self.secret = secret or os.urandom(32).hex()
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self.port: int = listener.getsockname()[1]
        self._server = Server(listener, self.secret)
        self._lock = threading.Lock()
        self._awaited = set(range(size))
        self._channels: dict[int, dict[int, Channel]] = {}

    def start(self, on_link: Callable[[int, Link], object]) -> None:
        """Call `on_link`, on other threads, for each rank. The port closes after the last."""
        self._server.start(functools.partial(self._add_channel, on_link))

    def close(self) -> None:
        self._server.close()

    def _add_channel(
        self, on_link: Callable[[int, Link], object], connection: socket.socket, rank: int, purpose: int
    ) -> None:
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
