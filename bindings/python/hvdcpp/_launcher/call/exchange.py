"""Carries a pickled call to the ranks and their results back."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection

from hvdcpp._launcher.base.server import Server
from hvdcpp._launcher.call.invitation import Invitation, listen

_CALLER_VARIABLE = "HVDCPP_CALLER"


class Exchange:
    """The caller's side. It listens on loopback alone, unless ranks may be on other hosts."""

    def __init__(self, call: Sequence[bytes], spans_hosts: bool) -> None:
        self._call = call
        self._lock = threading.Lock()
        self._job = ""
        self.results: list[bytes | None] = []  # By rank; empty until a rank has called.
        listener, self._invitation = listen(spans_hosts)
        self._server = Server(listener, self._invitation.secret)
        self._server.start(self._serve)

    def variables(self) -> dict[str, str]:
        """What a rank needs in its environment."""
        return {_CALLER_VARIABLE: json.dumps(self._invitation)}

    def close(self) -> None:
        self._server.close()

    def _serve(self, peer: socket.socket, rank: int, _purpose: int) -> None:
        with contextlib.suppress(OSError, EOFError), Connection(peer.detach()) as connection:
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
    invitation = Invitation(*json.loads(os.environ.pop(_CALLER_VARIABLE)))
    peer = invitation.accept("the caller of run()", int(os.environ["HOROVOD_RANK"]))
    connection: Connection = Connection(peer.detach())
    job = os.environ.get("HVDCPP_JOB_ID") or os.environ.get("HVDCPP_RESTARTS", "0")
    connection.send_bytes(json.dumps([job, int(os.environ["HOROVOD_SIZE"])]).encode())
    return connection
