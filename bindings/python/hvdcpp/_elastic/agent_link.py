"""Rank 0's connection to its agent, which carries commits to hvdrun."""

from __future__ import annotations

import mmap
import os
import select
import socket
from collections.abc import Sequence
from typing import Callable

from hvdcpp._elastic import protocol as wire
from hvdcpp._elastic.saved import Block

_GONE = "hvdrun no longer takes commits from this rank: the job is ending."


class AgentLink:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # Whatever default the script has set.
        is_connected = connection.connect_ex(f"\0{wire.socket_name()}") == 0 and wire.is_own_user(connection)
        self._wire = wire.Wire(connection)
        resume = self._wire.receive() if is_connected else None
        if not isinstance(resume, wire.Resume):
            raise RuntimeError(
                "hvd.elastic.run: hvdrun keeps the state of one program in a job, and another process of "
                "this rank has had it. Give each training program an hvdrun of its own."
            )
        self.resume = resume
        self.hosts_have_changed = False
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._lent: dict[int, Sequence[Block]] = {}
        self._offered = self._received = 0
        self._stored = wire.Stored(0, "")

    def receive_commit(self) -> memoryview:
        """Call it once, first. It is empty if there is none to resume from."""
        if not self.resume.is_shared:
            return self._wire.receive_bytes(self.resume.length)
        fd, length = self._wire.receive_shared(self.resume.length)
        try:
            return memoryview(mmap.mmap(fd, length))
        finally:
            os.close(fd)

    def offer(self, blocks: Sequence[Block], counters: int, is_baseline: bool, is_last: bool) -> None:
        """When this returns, the commit outlives this process."""
        self._offered += 1
        self._lent[self._offered] = blocks
        pieces: list[wire.Piece] = [
            block.view if block.fd is None else wire.SharedPiece(block.fd, len(block.view))
            for block in blocks
        ]
        listing = [(len(block.view), block.fd is not None) for block in blocks]
        self._wire.send(wire.Offer(self._offered, listing, counters, is_baseline, is_last), pieces)

    def catch_up(self) -> None:
        self._read_notes_while(lambda: bool(self._incoming.poll(0)))

    def await_receipt(self) -> None:
        self._read_notes_while(lambda: self._received < self._offered)

    def await_storage(self) -> str:
        """Why the last offer is not on disk, or nothing."""
        self._read_notes_while(lambda: self._stored.number < self._offered)
        return self._stored.error

    def _read_notes_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            note = self._wire.receive()
            if isinstance(note, wire.Released):
                del self._lent[note.number]
            elif isinstance(note, wire.Received):
                self._received = note.number
            elif isinstance(note, wire.Stored):
                self._stored = max(self._stored, note)
            elif isinstance(note, wire.HostsChanged):
                self.hosts_have_changed = note.is_pending
            else:
                raise ConnectionError(_GONE)
