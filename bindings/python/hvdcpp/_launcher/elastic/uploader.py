"""Runs in rank 0's agent: takes commits from the rank and uploads them to hvdrun.

The agent outlives the rank, so a commit that it holds survives the rank's death. The rank never waits
for the network: while one commit is on its way, a newer one replaces the one that waits.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import threading
from typing import NamedTuple

from hvdcpp._elastic.memory import create_file
from hvdcpp._elastic.protocol import CommitChannel, Offer, Piece, Released, Resume, SharedPiece, is_own_user
from hvdcpp._ipc import Channel
from hvdcpp._launcher.base.loop import start_thread


class _Upload(NamedTuple):
    offer: Offer
    pieces: list[Piece]


class Uploader:
    """Listens for the rank on the abstract socket `name`. It works on threads of its own."""

    def __init__(self, commits: Channel) -> None:
        self.name = f"hvdcpp-commits-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        self._hvdrun = CommitChannel(commits.socket)
        self._rank: CommitChannel | None = None
        self._changed = threading.Condition()
        self._waiting: _Upload | None = None
        self._is_finishing = False
        self._expects_offers = True
        start_thread(self._serve_rank)
        self._sender = start_thread(self._send_uploads)

    def finish(self) -> None:
        """Call this once the rank is gone. Its last commit is still sent, and then the connection ends."""
        with self._changed:
            self._is_finishing = True
            if self._rank:
                self._rank.shut(socket.SHUT_RDWR)  # What has arrived can still be read.
            else:
                self._expects_offers = False
                self._changed.notify()

    def join(self) -> None:
        self._sender.join()

    def _serve_rank(self) -> None:
        with contextlib.suppress(OSError):
            if rank := self._accept_rank():
                start_thread(self._forward_messages, rank)
                while isinstance(offer := rank.receive(), Offer):
                    pieces = [rank.receive_piece(length) for length in offer.piece_lengths]
                    self._enqueue(_Upload(offer, pieces))
        with self._changed:
            self._expects_offers = False
            self._changed.notify()

    def _accept_rank(self) -> CommitChannel | None:
        """Fetch the commit to resume from while the script starts, and give it to the first to connect."""
        with self._listener:
            resume = self._hvdrun.receive()
            if not isinstance(resume, Resume):
                return None
            commit = self._receive_commit(resume.length)
            while not is_own_user(connection := self._listener.accept()[0]):
                connection.close()
        with self._changed:
            if self._is_finishing:
                return None
            self._rank = rank = CommitChannel(connection)
        rank.share(resume, [commit])
        if isinstance(commit, SharedPiece):
            os.close(commit.fd)
        return rank

    def _receive_commit(self, length: int) -> Piece:
        """Receives into a memory file where that is allowed, so that the rank has nothing to copy."""
        fd = create_file(length) if length else None
        if fd is None:
            return self._hvdrun.receive_bytes(length)
        self._hvdrun.receive_into(memoryview(mmap.mmap(fd, length)))
        return SharedPiece(fd, length)

    def _forward_messages(self, rank: CommitChannel) -> None:
        while message := self._hvdrun.receive():
            rank.send(message)

    def _enqueue(self, upload: _Upload) -> None:
        with self._changed:
            replaced, self._waiting = self._waiting, upload
            self._changed.notify()
        if replaced:
            self._release(replaced)

    def _send_uploads(self) -> None:
        while upload := self._next_upload():
            self._hvdrun.send(upload.offer, upload.pieces)
            self._release(upload)
        self._hvdrun.shut(socket.SHUT_WR)

    def _next_upload(self) -> _Upload | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._expects_offers)
            upload, self._waiting = self._waiting, None
            return upload

    def _release(self, upload: _Upload) -> None:
        for piece in upload.pieces:
            if isinstance(piece, SharedPiece):
                os.close(piece.fd)
        assert self._rank
        self._rank.send(Released(upload.offer.number))
