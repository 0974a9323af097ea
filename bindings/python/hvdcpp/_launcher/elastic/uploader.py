"""In rank 0's agent: takes commits from the rank and carries them to hvdrun.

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
from hvdcpp._elastic.protocol import Offer, Piece, Released, Resume, SharedPiece, Wire, is_own_user
from hvdcpp._launcher.agent.protocol import Channel
from hvdcpp._launcher.supervision.loop import start_thread


class _Parcel(NamedTuple):
    offer: Offer
    pieces: list[Piece]


class Courier:
    def __init__(self, commits: Channel) -> None:
        self.name = f"hvdcpp-commits-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        self._hvdrun = Wire(commits.socket)
        self._rank: Wire | None = None
        self._changed = threading.Condition()
        self._waiting: _Parcel | None = None
        self._is_finishing = False
        self._expects_offers = True
        start_thread(self._serve_rank)
        self._sender = start_thread(self._send_parcels)

    def finish(self) -> None:
        """The rank is gone: send what it left, then end the connection."""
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
            if rank := self._greet_rank():
                start_thread(self._pass_on_notes, rank)
                while isinstance(offer := rank.receive(), Offer):
                    pieces: list[Piece] = [
                        rank.receive_shared(length) if is_shared else rank.receive_bytes(length)
                        for length, is_shared in offer.pieces
                    ]
                    self._hold(_Parcel(offer, pieces))
        with self._changed:
            self._expects_offers = False
            self._changed.notify()

    def _greet_rank(self) -> Wire | None:
        """The commit to resume from arrives while the script still starts. One process gets it."""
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
            self._rank = rank = Wire(connection)
        rank.send(resume._replace(is_shared=isinstance(commit, SharedPiece)), [commit])
        if isinstance(commit, SharedPiece):
            os.close(commit.fd)
        return rank

    def _receive_commit(self, length: int) -> Piece:
        """Into a memory file if it can, so that the rank has nothing to copy."""
        fd = create_file(length) if length else None
        if fd is None:
            return self._hvdrun.receive_bytes(length)
        self._hvdrun.receive_into(memoryview(mmap.mmap(fd, length)))
        return SharedPiece(fd, length)

    def _pass_on_notes(self, rank: Wire) -> None:
        while note := self._hvdrun.receive():
            rank.send(note)

    def _hold(self, parcel: _Parcel) -> None:
        with self._changed:
            replaced, self._waiting = self._waiting, parcel
            self._changed.notify()
        if replaced:
            self._release(replaced)

    def _send_parcels(self) -> None:
        while parcel := self._next_parcel():
            self._hvdrun.send(
                parcel.offer._replace(pieces=[(n, False) for n, _ in parcel.offer.pieces]), parcel.pieces
            )
            self._release(parcel)
        self._hvdrun.shut(socket.SHUT_WR)

    def _next_parcel(self) -> _Parcel | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._expects_offers)
            parcel, self._waiting = self._waiting, None
            return parcel

    def _release(self, parcel: _Parcel) -> None:
        for piece in parcel.pieces:
            if isinstance(piece, SharedPiece):
                os.close(piece.fd)
        assert self._rank
        self._rank.send(Released(parcel.offer.number))
