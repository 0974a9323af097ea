"""The socket on which a rank's runtime says that it lost a peer: `lost <rank> <peer>`."""

from __future__ import annotations

import os
import re
import socket
import struct
from collections.abc import Iterator

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LOST = re.compile(rb"lost \d+ (\d+)\s*")


class ReportSocket:
    def __init__(self) -> None:
        self.name = f"hvdcpp-report-{os.urandom(8).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.setblocking(False)
        self.socket.bind(f"\0{self.name}")

    def lost_peers(self) -> Iterator[int]:
        """The peers named by the reports that have arrived."""
        while True:
            try:
                report, ancillary, _, _ = self.socket.recvmsg(64, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            # An abstract socket has no permissions: any user can write to it.
            senders = [
                _CREDENTIALS.unpack(data)[1] for _, kind, data in ancillary if kind == socket.SCM_CREDENTIALS
            ]
            if senders == [os.getuid()] and (match := _LOST.fullmatch(report)):
                yield int(match[1])
