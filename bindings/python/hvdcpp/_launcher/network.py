"""This host's names and addresses."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
import time
from collections.abc import Sequence

from hvdcpp._launcher.command_line.hosts import merge_repeats
from hvdcpp._launcher.supervision.loop import start_thread
from hvdcpp._launcher.supervision.plan import Host

_SIOCGIFADDR = 0x8915
# A name that takes longer to resolve is left to ssh, which has a time limit and a message for it.
_RESOLVE_SECONDS = 1.0


def interface_addresses() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as query:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(query, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                addresses[name] = socket.inet_ntoa(reply[20:24])
    return addresses


def merge_local_names(hosts: Sequence[Host]) -> tuple[list[Host], str | None]:
    """Make one host of all names for this one. Returns the hosts and that name, if any."""
    local = _local_names([host.name for host in hosts])
    if not local:
        return list(hosts), None
    renamed = [Host(local[0] if name in local else name, slots) for name, slots in hosts]
    return merge_repeats(renamed), local[0]


def _local_names(names: Sequence[str]) -> list[str]:
    own_names = {"localhost", socket.gethostname().lower()}
    own_addresses = set(interface_addresses().values())
    local = {name for name in names if name.lower() in own_names}

    def resolve(name: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            address = socket.gethostbyname(name)
            if address in own_addresses or address.startswith("127."):
                local.add(name)

    deadline = time.monotonic() + _RESOLVE_SECONDS
    for thread in [start_thread(resolve, name) for name in names if name not in local]:
        thread.join(max(0, deadline - time.monotonic()))
    return [name for name in names if name in local]
