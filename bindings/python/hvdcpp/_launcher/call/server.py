"""Connections from a job's processes to its caller. Only those that know the secret are admitted."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
from collections.abc import Sequence
from typing import Callable, NamedTuple

from hvdcpp._launcher.base.handshake import CONTROL, admit, greet
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.base.machine import LOOPBACK, interface_addresses

_CONNECT_SECONDS = 2
_ROUNDS = 3  # A busy host may miss the short time limit for connecting.


class Invitation(NamedTuple):
    """All that is needed to connect to a server."""

    secret: str
    port: int
    addresses: Sequence[str]

    def __repr__(self) -> str:
        return f"{', '.join(self.addresses)}, port {self.port}"  # The secret stays out of logs.

    def accept(self, server_name: str, rank: int = 0, purpose: int = CONTROL) -> socket.socket:
        """Connect at the first address that works. Raises ConnectionError."""
        for address in [*self.addresses] * _ROUNDS:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                peer = socket.create_connection((address, self.port), _CONNECT_SECONDS)
                on_failure.callback(peer.close)
                greet(peer, self.secret, rank, purpose)
                on_failure.pop_all()
                return peer
        raise ConnectionError(f"cannot reach {server_name} at {self!r}. Allow TCP between the hosts.")


def listen(spans_hosts: bool) -> tuple[socket.socket, Invitation]:
    """A socket for a `Server`, with a new secret. It is on loopback alone, unless `spans_hosts`."""
    addresses = [LOOPBACK]
    if spans_hosts:
        addresses += [own for own in interface_addresses().values() if own != LOOPBACK]
    listener = socket.create_server(("" if spans_hosts else LOOPBACK, 0), backlog=socket.SOMAXCONN)
    listener.settimeout(None)  # The caller may have set a default time limit for all sockets.
    return listener, Invitation(os.urandom(32).hex(), listener.getsockname()[1], addresses)


class Server:
    """Calls `serve` on a new thread with each admitted connection, which it must close, and with its rank."""

    def __init__(
        self, listener: socket.socket, secret: str, serve: Callable[[socket.socket, int], None]
    ) -> None:
        self._listener = listener
        self._secret = secret
        self._serve = serve
        start_thread(self._accept)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.

    def _accept(self) -> None:
        with self._listener:
            while True:
                try:
                    start_thread(self._admit, self._listener.accept()[0])
                except OSError as error:
                    if error.errno == errno.EINVAL:  # `close` has been called.
                        return
                    time.sleep(0.1)  # No descriptor is free until some silent connections time out.

    def _admit(self, peer: socket.socket) -> None:
        try:
            rank, _ = admit(peer, self._secret)
        except OSError:
            peer.close()
        else:
            self._serve(peer, rank)
