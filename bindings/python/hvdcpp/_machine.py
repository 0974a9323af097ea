"""This host's network addresses and ports, and the cores and files that this process may use."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import socket
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_SIOCGIFADDR = 0x8915


class Endpoint(NamedTuple):
    address: str
    port: int


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
    return port


def reserve_port(port: int) -> socket.socket:
    """While the result is open, the kernel gives the port only to a server that names it. Raises OSError."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", port))
    return reservation


def interface_addresses() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as query:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(query, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                addresses[name] = socket.inet_ntoa(reply[20:24])
    return addresses


def allow_open_files(ranks: int) -> None:
    """Raise this process's limit as far as the connections and logs of that many ranks need, if it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 6 * ranks + 64
    if soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, int(min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])))


def thread_count(environment: Mapping[str, str]) -> int:
    """The most threads that these variables ask for. OpenMP takes a list, for nested regions."""
    texts = [environment.get(name, "").partition(",")[0].strip() for name in THREAD_COUNT_VARIABLES]
    return max((int(text) for text in texts if text.isdecimal()), default=1)


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each enclosing cgroup that has one."""
    for line in read_text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for ancestor in (relative, *relative.parents):
            if controllers:
                directory = mount / "cpu" / ancestor
                limit = [
                    read_text(directory / "cpu.cfs_quota_us"),
                    read_text(directory / "cpu.cfs_period_us"),
                ]
            else:
                limit = read_text(mount / ancestor / "cpu.max").split()
            if len(limit) == 2 and all(number.isdigit() for number in limit):
                yield int(limit[0]) / int(limit[1])


def read_text(path: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
