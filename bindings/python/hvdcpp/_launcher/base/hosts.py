"""Host lists: reads them from -H and from hostfiles, and chooses the slots that a job uses."""

from __future__ import annotations

import codecs
import contextlib
import re
import socket
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._machine import interface_addresses

_MAX_HOSTFILE_BYTES = 16 << 20
MAX_SLOTS = 1 << 16
# A name that takes longer to resolve is left to ssh, which has a time limit and a message for it.
_RESOLVE_SECONDS = 1.0

# mpirun hands names to ssh and to remote shells, so a name must not look like an option or like shell syntax.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_ENTRY = re.compile(
    r"""(?P<name>[^\s:]+)
        (?: (?: \s*:\s* | \s+slots\s*=\s* | \s+ ) (?P<slots>[0-9]{1,9}) )?
        (?: \s+max[-_]slots\s*=\s*[0-9]+ )?""",
    re.VERBOSE | re.IGNORECASE,
)


class Host(NamedTuple):
    """An entry of a host list. `slots` is how many ranks may run there."""

    name: str
    slots: int


def parse_host_list(text: str) -> list[Host]:
    """Read `a:2,b:2`. Raises ValueError."""
    hosts = merge_repeats(_parse_entry(entry.strip()) for entry in text.split(",") if entry.strip())
    if not hosts:
        raise ValueError(f"expected hosts such as a:2,b:2, got {text!r}")
    return hosts


def read_hostfile(path: str) -> list[Host]:
    """Raises ValueError, which names the file and the bad line."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    if len(content) > _MAX_HOSTFILE_BYTES:
        raise ValueError(f"{path!r} is too large to be a hostfile")
    try:
        return parse_hostfile(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_hostfile(content: bytes) -> list[Host]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    hosts = []
    # Files joined with `cat` have byte-order marks in the middle too.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.replace("\ufeff", "")), start=1):
        if entry := line.partition("#")[0].strip():
            try:
                hosts.append(_parse_entry(entry))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    if not hosts:
        raise ValueError("it names no host; write lines such as 'a slots=2'")
    return merge_repeats(hosts)


def merge_repeats(hosts: Iterable[Host]) -> list[Host]:
    """A host that is named again gains slots, as in the node files of batch systems."""
    merged: dict[str, Host] = {}
    for host in hosts:
        first = merged.get(host.name.lower(), Host(host.name, 0))
        merged[host.name.lower()] = Host(first.name, first.slots + host.slots)
    return list(merged.values())


def merge_local_names(hosts: Sequence[Host]) -> tuple[list[Host], str | None]:
    """Merge the entries that mean this host. Returns the new list, and this host's name in it, if any."""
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


def fill(hosts: Sequence[Host], size: int | None) -> list[Host]:
    """The hosts that `size` ranks occupy, each with the slots that are used."""
    available = sum(host.slots for host in hosts)
    remaining = available if size is None else size
    if remaining > available:
        listing = ", ".join(f"{host.name}:{host.slots}" for host in hosts[:8])
        raise UsageError(
            f"too few slots: -np asks for {size}, and the hosts have {available} "
            f"({listing}{', ...' if len(hosts) > 8 else ''}); lower -np, or add slots as in HOST:N"
        )
    used = []
    for host in hosts:
        if count := min(host.slots, remaining):
            used.append(Host(host.name, count))
            remaining -= count
    return used


def _parse_entry(entry: str) -> Host:
    shown = repr(entry[:80])
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(f"expected HOST, HOST:N or HOST slots=N, got {shown}")
    if "@" in match["name"]:
        raise ValueError(f"{shown} names a user; set `User` for that host in ~/.ssh/config instead")
    if not _NAME.fullmatch(match["name"]):
        raise ValueError(f"{shown} does not start with a host name or an IPv4 address")
    slots = int(match["slots"] or 1)
    if not 1 <= slots <= MAX_SLOTS:
        raise ValueError(f"{shown} must have from 1 to {MAX_SLOTS} slots")
    return Host(match["name"], slots)
