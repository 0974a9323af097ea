"""The means of talking that ranks share with hvdrun and its agents. Only the standard library is used."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

REPORT_SOCKET_VARIABLE = "HVDCPP_REPORT_SOCKET"

_HEADER = struct.Struct("!BI")  # kind, length


class Channel:
    """Frames on a stream socket, for one sending and one receiving thread.

    Sending to a peer that is gone does nothing; the receiver is the one to notice.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send_frame(self, kind: int, payload: bytes) -> None:
        with contextlib.suppress(OSError):
            self.socket.sendall(_HEADER.pack(kind, len(payload)) + payload)

    def receive_frame(self) -> tuple[int, bytes] | None:
        """The kind and the payload of the next frame, or None once the connection has ended."""
        try:
            kind, length = _HEADER.unpack(receive_exactly(self.socket, _HEADER.size))
            return kind, receive_exactly(self.socket, length)
        except OSError:
            return None

    def finish_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)


def receive_exactly(connection: socket.socket, size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        part = connection.recv(size - len(received))
        if not part:
            raise ConnectionError("the connection was closed")
        received += part
    return bytes(received)


def report(event: str, *numbers: int) -> None:
    """Tell this rank's agent of an event that the runtime cannot see. Without an agent it does nothing."""
    if name := os.environ.get(REPORT_SOCKET_VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            text = " ".join(map(str, (event, os.environ.get("HOROVOD_RANK", 0), *numbers)))
            sender.sendto(text.encode(), socket.MSG_DONTWAIT, f"\0{name}")
