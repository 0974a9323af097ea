"""What rank 0, its agent and hvdrun say to each other about commits.

Only the rank knows what a commit's bytes mean. They follow their message, in pieces.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Callable, NamedTuple, Union

from hvdcpp._elastic.memory import allocate
from hvdcpp._launcher.agent.protocol import Channel

SOCKET_VARIABLE = "HVDCPP_COMMIT_SOCKET"

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SILENCE_SECONDS = 10


class Resume(NamedTuple):
    """To the rank, first of all. The commit to go on from follows, unless `length` is 0."""

    length: int
    origin: str  # Where that commit lay, for an error message.
    restarts: int
    is_far: bool  # Whether rank 0's host is another than hvdrun's.
    is_shared: bool = False  # Whether the commit comes as a descriptor.


class Offer(NamedTuple):
    """Toward hvdrun: a commit. Numbers rise, and start anew with the ranks."""

    number: int
    pieces: Sequence[tuple[int, bool]]  # The length of each, and whether it comes as a descriptor.
    counters: int  # A checksum of the script's place in its work.
    is_baseline: bool  # The state before any training: no progress, and not for the disk.
    is_last: bool  # The ranks leave after it, for a change of hosts.

    @property
    def length(self) -> int:
        return sum(length for length, _ in self.pieces)


class Released(NamedTuple):
    """From the agent: the memory of this offer may be used again."""

    number: int


class Received(NamedTuple):
    """From hvdrun: it holds this offer."""

    number: int


class Stored(NamedTuple):
    """From hvdrun: it has done all that it will with this offer. `error` says why it is not on disk."""

    number: int
    error: str


class HostsChanged(NamedTuple):
    """From hvdrun: whether the job should move to other hosts."""

    is_pending: bool


class SharedPiece(NamedTuple):
    """The first bytes of a memfd."""

    fd: int
    length: int


Note = Union[Resume, Offer, Released, Received, Stored, HostsChanged]
Piece = Union[memoryview, SharedPiece]

_NOTE_TYPES: tuple[type[Note], ...] = (Resume, Offer, Released, Received, Stored, HostsChanged)


class Wire:
    """Notes on a stream socket. Any thread may send; sending to a peer that is gone does nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._channel = Channel(connection)
        self._sending = threading.Lock()

    def send(self, note: Note, pieces: Sequence[Piece] = ()) -> None:
        """A shared piece goes as a descriptor where the note says so, and otherwise as its bytes."""
        with self._sending, contextlib.suppress(OSError):
            self._channel.send_frame(_NOTE_TYPES.index(type(note)), json.dumps(note).encode())
            for index, piece in enumerate(pieces):
                if not isinstance(piece, SharedPiece):
                    self.socket.sendall(piece)
                elif isinstance(note, Resume) or (isinstance(note, Offer) and note.pieces[index][1]):
                    socket.send_fds(self.socket, [b"\0"], [piece.fd])
                else:
                    self._send_content(piece)

    def receive(self) -> Note | None:
        """None once the connection has ended."""
        frame = self._channel.receive_frame()
        return None if frame is None else _NOTE_TYPES[frame[0]](*json.loads(frame[1]))

    def receive_bytes(self, length: int, on_progress: Callable[[], object] = lambda: None) -> memoryview:
        """Raises OSError if the connection ends first."""
        return self.receive_into(allocate(length), on_progress)

    def receive_into(self, data: memoryview, on_progress: Callable[[], object] = lambda: None) -> memoryview:
        rest = data
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
            on_progress()
        return data

    def receive_shared(self, length: int) -> SharedPiece:
        """Raises OSError if the connection ends first."""
        _, fds, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not fds:
            raise ConnectionError("the connection was closed")
        return SharedPiece(fds[0], length)

    def shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)

    def _send_content(self, piece: SharedPiece) -> None:
        # Not sendfile, which lends the pages to the socket: the rank may soon write to them again.
        with mmap.mmap(piece.fd, piece.length, access=mmap.ACCESS_READ) as content:
            self.socket.sendall(content)


def socket_name() -> str:
    """Empty except on rank 0 of a job whose commits hvdrun keeps."""
    return os.environ.get(SOCKET_VARIABLE, "")


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions: any user can listen on one or connect to it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def notice_silence(connection: socket.socket) -> None:
    """End a TCP connection soon after the other host has lost power or its network.

    The kernel answers the probes, so a busy or suspended peer is not taken for dead.
    """
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _SILENCE_SECONDS - 1)
