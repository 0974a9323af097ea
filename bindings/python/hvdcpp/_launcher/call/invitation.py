"""The address and the secret with which a job's processes connect to its caller."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from hvdcpp._launcher.base.handshake import CONTROL, greet
from hvdcpp._machine import LOOPBACK, interface_addresses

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
