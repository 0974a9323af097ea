"""What mpirun runs for each rank: connects to hvdrun, then becomes that rank's agent."""

from __future__ import annotations

import os
import socket
import sys

from hvdcpp._launcher.agent import agent
from hvdcpp._launcher.agent.protocol import Channel, Link, channel_count
from hvdcpp._launcher.starters import handshake

_CONNECT_SECONDS = 5


def main(rank_variable: str, port: str, *addresses: str) -> None:
    secret = os.environ.pop(handshake.SECRET_VARIABLE)
    rank = int(os.environ[rank_variable])

    def connect(address: str, purpose: int) -> Channel:
        connection = socket.create_connection((address, int(port)), _CONNECT_SECONDS)
        handshake.greet(connection, secret, rank, purpose)
        return Channel(connection)

    problems = []
    for address in addresses:
        try:
            link = Link(*(connect(address, purpose) for purpose in range(channel_count(rank))))
        except OSError as error:
            problems.append(f"{address}:{port}: {error}")
        else:
            agent.serve(link)
            return
    sys.exit(f"rank {rank} on {socket.gethostname()} cannot reach hvdrun at {'; '.join(problems)}")
