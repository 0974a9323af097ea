"""The socket on which a rank's runtime tells its agent of events, as `<event> <rank> <number>...`.

| event          | meaning                                                     |
| -------------- | ----------------------------------------------------------- |
| `arrived`      | it has entered `init()`                                     |
| `timeout`      | it has waited too long for MPI to start, for unknown ranks  |
| `lost PEER`    | a request fails because that rank died, left or never came  |
| `stalled PEER` | a request fails because that rank kept it waiting too long  |
| `mpi`          | it has started MPI                                          |
| `exiting CODE` | it exits with that code, but may first have to wait for MPI |
| `raised`       | its script, an elastic one, has ended in an exception       |
| `usage N...`   | its figures for `--report`                                  |
| `hooked`       | its Python has run the start-up hook of `--as-torchrun`     |

The agent adds events of its own: those of `python_watch`, and `limits N...`, with the `Limits` under which
the rank has ended.
"""

from __future__ import annotations

import os
import re
import socket
import struct
from collections.abc import Iterator

from hvdcpp._launcher.agent.protocol import Reported

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_REPORT = re.compile(rb"([a-z]+) \d+((?: -?\d+)*)\s*")
_MOST_BYTES = 4096


class ReportSocket:
    def __init__(self) -> None:
        self.name = f"hvdcpp-report-{os.urandom(8).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.setblocking(False)
        self.socket.bind(f"\0{self.name}")

    def take(self) -> Iterator[Reported]:
        """The reports that have arrived."""
        while True:
            try:
                text, ancillary, _, _ = self.socket.recvmsg(_MOST_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            # An abstract socket has no permissions: any user can write to it.
            senders = [
                _CREDENTIALS.unpack(data)[1] for _, kind, data in ancillary if kind == socket.SCM_CREDENTIALS
            ]
            if senders == [os.getuid()] and (match := _REPORT.fullmatch(text)):
                yield Reported(match[1].decode(), [int(number) for number in match[2].split()])
