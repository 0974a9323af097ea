"""A process beside rank 0's agent, which takes commits from the rank and uploads them to hvdrun.

It outlives the rank and the agent, so a commit that it holds survives the death of both. That is needed
because mpirun kills every agent as soon as any rank has died. The rank never waits for the network: while
one commit is on its way, a newer one replaces the one that waits.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Collection
from typing import NamedTuple

from hvdcpp._elastic.memory import create_file
from hvdcpp._elastic.protocol import (
    CommitChannel,
    Offer,
    Piece,
    Released,
    Resume,
    SharedPiece,
    give_up_when_stalled,
    is_own_user,
)
from hvdcpp._ipc import Channel
from hvdcpp._launcher.base.loop import start_thread

# Batch systems send these to every process of a job, and the rank may answer them with a last commit.
_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_LAST_WORD_SECONDS = 30


class Uploader:
    """The agent's handle on that process, which listens for the rank on the abstract socket `name`.

    Create it before the agent starts threads or adopts orphans. It takes `commits` away from the agent.
    """

    def __init__(self, commits: Channel) -> None:
        self.name = f"hvdcpp-commits-{os.urandom(8).hex()}"
        self._process, agent = socket.socketpair()
        with agent, commits.socket as hvdrun, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self.name}")
            listener.listen()
            if middle := os.fork():
                os.waitpid(middle, 0)
                return
            try:
                os.setsid()
                if os.fork() == 0:  # As an orphan, it is not among the processes that the agent ends.
                    _detach(kept_fds=[agent.fileno(), hvdrun.fileno(), listener.fileno()])
                    _Uploads(listener, hvdrun).serve(agent)
            finally:
                os._exit(0)

    def finish(self) -> None:
        """Call this once the rank is gone. Its last commit is still sent, and then the connection ends."""
        with contextlib.suppress(OSError):
            self._process.shutdown(socket.SHUT_WR)

    def join(self) -> None:
        with contextlib.suppress(OSError):
            self._process.recv(1)


def main(commits_fd: str) -> None:
    """Stands in for the agent of a rank that has none, such as a Ray actor. It must die with that rank.

    It prints the name of the uploader's socket.
    """
    uploader = Uploader(Channel(socket.socket(fileno=int(commits_fd))))
    print(uploader.name, flush=True)
    uploader.join()


def _detach(kept_fds: Collection[int]) -> None:
    """Let go of the agent's descriptors, since hvdrun and mpirun tell the agent's end by their closing."""
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in kept_fds:
            os.dup2(null, fd)


class _Upload(NamedTuple):
    offer: Offer
    pieces: list[Piece]


class _Uploads:
    """The work of that process."""

    def __init__(self, listener: socket.socket, hvdrun: socket.socket) -> None:
        self._listener = listener
        self._hvdrun_socket = hvdrun
        self._hvdrun = CommitChannel(hvdrun)
        self._rank: CommitChannel | None = None
        self._forwarder: threading.Thread | None = None
        self._changed = threading.Condition()
        self._waiting: _Upload | None = None
        self._is_finishing = False
        self._expects_offers = True

    def serve(self, agent: socket.socket) -> None:
        """Returns once the rank can offer no more, and its last commit is sent."""
        start_thread(self._serve_rank)
        start_thread(self._finish_after, agent)
        while upload := self._next_upload():
            self._hvdrun.send(upload.offer, upload.pieces)
            self._release(upload)
        self._hvdrun.shut(socket.SHUT_WR)
        # A message that reaches a closed socket resets the connection, which discards what is still to be
        # sent. So hvdrun closes first.
        if self._forwarder:
            self._forwarder.join(_LAST_WORD_SECONDS)

    def _finish_after(self, agent: socket.socket) -> None:
        agent.recv(1)  # It returns when the agent calls `finish`, or dies.
        give_up_when_stalled(self._hvdrun_socket)
        with self._changed:
            self._is_finishing = True
            if self._rank:
                self._rank.shut(socket.SHUT_RDWR)  # What has arrived can still be read.
            else:
                self._expects_offers = False
                self._changed.notify()

    def _serve_rank(self) -> None:
        with contextlib.suppress(OSError):
            if rank := self._accept_rank():
                self._forwarder = start_thread(self._forward_messages, rank)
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
        with open(fd, "wb", closefd=False) as file:
            file.writelines(self._hvdrun.receive_chunks(length))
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
