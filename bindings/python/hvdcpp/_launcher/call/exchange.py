"""Carries a pickled call to the ranks and their results back, over connections that a secret guards."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection

from hvdcpp._launcher.base.handshake import CONTROL, admit, greet
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.base.machine import interface_addresses

_CALLER_VARIABLE = "HVDCPP_CALLER"
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 2


class Exchange:
    """The caller's side. It listens on loopback alone, unless ranks may be on other hosts."""

    def __init__(self, call: Sequence[bytes], spans_hosts: bool) -> None:
        self._call = call
        self._secret = os.urandom(32).hex()
        self._addresses = [_LOOPBACK]
        if spans_hosts:
            self._addresses += [own for own in interface_addresses().values() if own != _LOOPBACK]
        self._listener = socket.create_server(("" if spans_hosts else _LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._lock = threading.Lock()
        self._job = ""
        self.results: list[bytes | None] = []  # By rank; empty until a rank has called.
        start_thread(self._accept)

    def variables(self) -> dict[str, str]:
        """What a rank needs in its environment."""
        port = self._listener.getsockname()[1]
        return {_CALLER_VARIABLE: json.dumps([self._secret, port, self._addresses])}

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                start_thread(self._serve, self._listener.accept()[0])

    def _serve(self, peer: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError), peer:
            rank, _ = admit(peer, self._secret)
            with Connection(peer.detach()) as connection:
                results = self._results_of(*json.loads(connection.recv_bytes()))
                for part in self._call:
                    connection.send_bytes(part)
                results[rank] = connection.recv_bytes()
                connection.send_bytes(b"")

    def _results_of(self, job: str, size: int) -> list[bytes | None]:
        """The list for this job's results. After an elastic restart, it replaces the earlier one."""
        with self._lock:
            if job != self._job:
                self._job, self.results = job, [None] * size
            return self.results


def connect_to_caller() -> Connection:
    """A rank's side. It then receives the call's parts, sends the result, and waits for an empty reply."""
    secret, port, addresses = json.loads(os.environ.pop(_CALLER_VARIABLE))
    for address in addresses:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address, port), _CONNECT_SECONDS) as peer,
        ):
            greet(peer, secret, int(os.environ["HOROVOD_RANK"]), CONTROL)
            connection: Connection = Connection(peer.detach())
            job = [os.environ["HVDCPP_JOB_ID"], int(os.environ["HOROVOD_SIZE"])]
            connection.send_bytes(json.dumps(job).encode())
            return connection
    raise ConnectionError(
        f"cannot reach the caller of hvdcpp.run() at {', '.join(addresses)}, port {port}. "
        "Allow TCP between the hosts."
    )
