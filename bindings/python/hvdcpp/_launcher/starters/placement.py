"""Checks that mpirun has put each rank on the host that hvdrun chose for it.

Names prove nothing, since a host has many. So each agent says which kernel and which network it finds itself
on, and hvdrun compares that with what the preflight found on the host of that name.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hvdcpp._launcher.agent.main import serve
from hvdcpp._launcher.agent.protocol import Link
from hvdcpp._launcher.starters.rendezvous import connect


class Location(NamedTuple):
    kernel: str  # The kernel's boot id. Containers that share it also share the machine's cores.
    network: int  # The network namespace.
    hostname: str

    @classmethod
    def here(cls) -> Location:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(kernel, os.stat("/proc/self/ns/net").st_ino, socket.gethostname())

    def is_same_host(self, other: Location) -> bool:
        return (self.kernel, self.network) == (other.kernel, other.network)


def main(rank_variable: str, port: str, *addresses: str) -> None:
    """What mpirun runs for each rank: tell hvdrun where this is, and then serve as that rank's agent."""
    link = connect(rank_variable, port, *addresses)
    link.control.send_frame(0, json.dumps(Location.here()).encode())
    serve(link)


def receive_location(link: Link) -> Location | None:
    """None if the agent has gone."""
    frame = link.control.receive_frame()
    return Location(*json.loads(frame[1])) if frame else None


def wrong_host(actual: Location, expected: Location, known: Mapping[str, Location]) -> str | None:
    """The name of the host that a rank is on, unless that is the expected one."""
    if actual.is_same_host(expected):
        return None
    for name, location in known.items():
        if actual.is_same_host(location):
            return name
    # mpirun may have been told to start its ranks in containers or virtual machines on the right hosts.
    return (
        None if actual.kernel == expected.kernel or actual.hostname == expected.hostname else actual.hostname
    )
