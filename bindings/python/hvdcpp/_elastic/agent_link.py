"""Rank 0's connection to the process beside its agent that uploads commits to hvdrun."""

from __future__ import annotations

import os
import select
import socket
import threading
from collections.abc import Sequence
from typing import Callable

from hvdcpp._elastic import protocol
from hvdcpp._elastic.memory import map_file
from hvdcpp._elastic.saved import Block
from hvdcpp._ipc import REPORT_SOCKET_VARIABLE

_GONE = "hvdrun no longer takes commits from this rank: the job is ending."
_TAKEN = (
    "hvd.elastic.run: hvdrun keeps the state of one program in a job, and another process of this rank has "
    "had it. Give each training program an hvdrun of its own."
)
_OTHER_NETWORK = (
    "hvd.elastic.run: rank 0 cannot hand its commits to hvdrun, because it runs in another network "
    "namespace. Start hvdrun inside that namespace."
)


def _can_reach_agent() -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"\0{os.environ.get(REPORT_SOCKET_VARIABLE)}") == 0


class AgentLink:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # The script may have set a default time limit for all sockets.
        is_connected = connection.connect_ex(f"\0{protocol.socket_name()}") == 0
        self._agent = protocol.CommitChannel(connection)
        resume = self._agent.receive() if is_connected and protocol.is_own_user(connection) else None
        if not isinstance(resume, protocol.Resume):
            raise RuntimeError(_TAKEN if _can_reach_agent() else _OTHER_NETWORK)
        self.resume = resume
        self.hosts_have_changed = False
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        # By offer. Holding the blocks keeps their memory from being reused while the uploader reads it.
        self._unreleased: dict[int, Sequence[Block]] = {}
        self._last_offered = self._last_received = 0
        self._last_stored = protocol.Stored(0, "")

    def receive_commit(self) -> memoryview:
        """The commit to resume from, which is empty if there is none. Call this once, before any other."""
        piece = self._agent.receive_piece(self.resume.length)
        if not isinstance(piece, protocol.SharedPiece):
            return piece
        try:
            return map_file(piece.fd, piece.length)
        finally:
            os.close(piece.fd)

    def offer(self, blocks: Sequence[Block], counters: int, is_baseline: bool, is_last: bool) -> None:
        """Give the uploader a commit. When this returns, the commit outlives this process."""
        self._last_offered += 1
        self._unreleased[self._last_offered] = blocks
        pieces: list[protocol.Piece] = [
            block.view if block.fd is None else protocol.SharedPiece(block.fd, len(block.view))
            for block in blocks
        ]
        lengths = [len(block.view) for block in blocks]
        offer = protocol.Offer(self._last_offered, lengths, counters, is_baseline, is_last)
        # No signal handler can raise on another thread. After half an offer, the next would complete it.
        sender = threading.Thread(target=self._agent.share, args=(offer, pieces), daemon=True)
        sender.start()
        sender.join()
        self.read_pending()  # This raises if the uploader had stopped listening.

    def read_pending(self) -> None:
        """Handle the messages that have arrived, without waiting for more."""
        self._read_while(lambda: bool(self._incoming.poll(0)))

    def await_receipt(self) -> None:
        """Wait until hvdrun holds the last offer."""
        self._read_while(lambda: self._last_received < self._last_offered)

    def await_storage(self) -> str:
        """Wait until hvdrun has written the last offer to disk. Returns why it could not, or ""."""
        self._read_while(lambda: self._last_stored.number < self._last_offered)
        return self._last_stored.error

    def _read_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            message = self._agent.receive()
            if isinstance(message, protocol.Released):
                del self._unreleased[message.number]
            elif isinstance(message, protocol.Received):
                self._last_received = message.number
            elif isinstance(message, protocol.Stored):
                self._last_stored = max(self._last_stored, message)
            elif isinstance(message, protocol.HostsChanged):
                self.hosts_have_changed = message.is_pending
            else:
                raise ConnectionError(_GONE)
