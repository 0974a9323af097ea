"""The messages about commits that pass between rank 0, its uploader and hvdrun.

A commit's bytes follow the message that announces them. Only the rank knows what those bytes mean.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple, Union

from hvdcpp._elastic.memory import allocate
from hvdcpp._ipc import Channel

SOCKET_VARIABLE = "HVDCPP_COMMIT_SOCKET"

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
SILENCE_SECONDS = 10
_STALL_SECONDS = 30
_CHUNK_BYTES = 1 << 20

# On one host, each piece starts with one of these bytes.
_BYTES_FOLLOW, _FILE_ATTACHED = b"b", b"f"


class Resume(NamedTuple):
    """The first message to the rank. The commit to resume from follows as one piece, which may be empty."""

    length: int
    origin: str  # Where the commit came from, for error messages.
    restarts: int
    is_remote: bool  # Whether rank 0 and hvdrun run on different hosts.


class Offer(NamedTuple):
    """From the rank, for hvdrun: a commit, whose pieces follow."""

    number: int  # Counts from 1 at each start of the ranks.
    piece_lengths: Sequence[int]
    counters: int  # A checksum that tells how far the script has come; see `counters.py`.
    is_baseline: bool  # It is the state before any training, so it is no progress and is not written to disk.
    is_last: bool  # The ranks exit after it, because the hosts have changed.


class Released(NamedTuple):
    """From the uploader: the rank may reuse the memory of this offer."""

    number: int


class Received(NamedTuple):
    """From hvdrun: this offer has arrived."""

    number: int


class Stored(NamedTuple):
    """From hvdrun: it has finished with this offer. If it could not keep it or write it, `error` says why."""

    number: int
    error: str


class HostsChanged(NamedTuple):
    """From hvdrun: whether the job should move to other hosts."""

    is_pending: bool


class SharedPiece(NamedTuple):
    """The first `length` bytes of a memory file, which another process on this host can map."""

    fd: int
    length: int


Message = Union[Resume, Offer, Released, Received, Stored, HostsChanged]
Piece = Union[memoryview, SharedPiece]

_MESSAGE_TYPES: tuple[type[Message], ...] = (Resume, Offer, Released, Received, Stored, HostsChanged)


class CommitChannel:
    """Messages and commits on a stream socket.

    Any thread may send, and sending to a peer that is gone does nothing. One thread receives. The methods
    that receive a commit raise OSError if the connection ends first.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._frames = Channel(connection)
        self._sending = threading.Lock()

    def send(self, message: Message, pieces: Sequence[Piece] = ()) -> None:
        """The pieces go as one run of bytes, which the peer reads with `receive_bytes` or `receive_into`."""
        with self._sending, contextlib.suppress(OSError):
            self._send_frame(message)
            for piece in pieces:
                if isinstance(piece, SharedPiece):
                    # sendfile would let the socket go on reading these pages after the rank has reused them.
                    with mmap.mmap(piece.fd, piece.length, access=mmap.ACCESS_READ) as content:
                        self._socket.sendall(content)
                else:
                    self._socket.sendall(piece)

    def share(self, message: Message, pieces: Sequence[Piece]) -> None:
        """For a peer on this host, which calls `receive_piece` for each. A shared piece is not copied."""
        with self._sending, contextlib.suppress(OSError):
            self._send_frame(message)
            for piece in pieces:
                if isinstance(piece, SharedPiece):
                    socket.send_fds(self._socket, [_FILE_ATTACHED], [piece.fd])
                else:
                    self._socket.sendall(_BYTES_FOLLOW)
                    self._socket.sendall(piece)

    def receive(self) -> Message | None:
        """The next message, or None once the connection has ended."""
        frame = self._frames.receive_frame()
        return None if frame is None else _MESSAGE_TYPES[frame[0]](*json.loads(frame[1]))

    def receive_bytes(self, length: int, on_progress: Callable[[], object] = lambda: None) -> memoryview:
        return self.receive_into(allocate(length), on_progress)

    def receive_into(self, data: memoryview, on_progress: Callable[[], object] = lambda: None) -> memoryview:
        rest = data
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
            on_progress()
        return data

    def receive_chunks(self, length: int) -> Iterator[memoryview]:
        """Needs little memory. Each chunk is overwritten by the next."""
        buffer = memoryview(bytearray(min(length, _CHUNK_BYTES)))
        for start in range(0, length, _CHUNK_BYTES):
            yield self.receive_into(buffer[: length - start])

    def receive_piece(self, length: int) -> Piece:
        """The caller closes the descriptor of a shared piece."""
        kind, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        if kind == _BYTES_FOLLOW:
            return self.receive_bytes(length)
        if not fds:
            raise ConnectionError("the connection was closed")
        return SharedPiece(fds[0], length)

    def shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def _send_frame(self, message: Message) -> None:
        self._frames.send_frame(_MESSAGE_TYPES.index(type(message)), json.dumps(message).encode())


def socket_name() -> str:
    """The uploader's socket for commits. It is empty except on rank 0 of a job whose commits hvdrun keeps."""
    return os.environ.get(SOCKET_VARIABLE, "")


def is_own_user(connection: socket.socket) -> bool:
    """Whether the peer runs as this user. Any user can listen on an abstract socket, or connect to one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def give_up_when_stalled(connection: socket.socket) -> None:
    """End the connection once its peer has taken no data for a long time."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)


def notice_silence(connection: socket.socket) -> None:
    """Tune TCP keep-alive so that a connection ends soon after the other host has lost power or its network.

    The kernel answers the probes, so a busy or suspended peer is not taken for dead.
    """
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENCE_SECONDS - 1)


def notice_silence_while_sending(connection: socket.socket) -> None:
    """Like `notice_silence`, whose probes stop while sent data waits for its acknowledgement.

    It is only for short messages, since a peer that leaves its buffer full counts as silent too.
    """
    notice_silence(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
