"""What the elastic flags mean together."""

from __future__ import annotations

import math
import numbers
import socket
from collections.abc import Sequence
from typing import NamedTuple

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import Host, fill, merge_local_names
from hvdcpp._launcher.command_line.flags import DEFAULT_SLOTS_PER_HOST, FLAGS_BY_GROUP
from hvdcpp._launcher.command_line.options import Options


class Settings(NamedTuple):
    is_elastic: bool  # Otherwise the hosts are fixed, and only the state directory and `max_restarts` matter.
    hosts: Sequence[Host]  # Empty if there is a discovery script.
    start_size: int
    min_size: int
    timeout_seconds: float
    notices: Sequence[str]
    max_size: int | None = None
    discovery_script: str | None = None
    slots_per_host: int = DEFAULT_SLOTS_PER_HOST
    reset_limit: int | None = None
    cooldown_range: tuple[float, float] | None = None
    state_directory: str | None = None
    max_restarts: int | None = None  # The flag of torchrun.


def settings_from(options: Options) -> Settings:
    """Check the flags against each other, and fill in their defaults. Raises UsageError."""
    given = dict(options.elastic)
    listed = options.hosts or options.hostfile_hosts
    given["max_restarts"] = options.torchrun.get("max_restarts")
    if "min_size" not in given and "discovery_script" not in given:
        return _fixed_size(options, listed)

    min_size = given.pop("min_size", options.size or 1)
    start_size = options.size or min_size
    if min_size > start_size:
        raise UsageError(f"--min-np {min_size} is more than -np {start_size}; lower it, or raise -np")
    if given.get("max_size", start_size) < start_size:
        flag = "-np" if options.size else "--min-np"
        raise UsageError(f"--max-np {given['max_size']} is less than {flag} {start_size}; raise it")
    notices = []
    if "discovery_script" not in given:
        fill(listed or [Host("", start_size)], start_size)  # Refuses too few slots.
        listed = merge_local_names(listed)[0] if listed else [Host(socket.gethostname(), start_size)]
        if "slots_per_host" in given:
            notices.append("--slots-per-host has no effect without --host-discovery-script")
    elif listed:
        raise UsageError("give either --host-discovery-script or a list of hosts, not both")
    return Settings(True, listed, start_size, min_size, options.value("elastic_timeout"), notices, **given)


def check_count(name: str, value: object, least: int = 1) -> int:
    """Check a number that the caller of a Python function has passed. Raises ValueError."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}. Pass an integer of at least {least}.")
    return int(value)


def check_seconds(name: str, value: object) -> float:
    """Check a time limit that the caller of a Python function has passed. Raises ValueError."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}. Pass a positive number of seconds.")
    return float(value)


def _fixed_size(options: Options, listed: Sequence[Host]) -> Settings:
    if listed:
        hosts = fill(listed, options.size)
    elif options.size:
        hosts = [Host(socket.gethostname(), options.size)]
    else:
        raise UsageError("give the number of ranks before the command, as in: -np 4")
    fields = [f"elastic.{name}" for name in options.elastic]
    unused = [flag.names[0] for flag in FLAGS_BY_GROUP["elastic limits"] if flag.field in fields]
    notices = [f"{flag} has no effect without --min-np or --host-discovery-script" for flag in unused]
    size = sum(host.slots for host in hosts)
    max_restarts = options.torchrun.get("max_restarts")
    return Settings(
        False,
        hosts,
        size,
        size,
        options.value("elastic_timeout") if max_restarts else 0,
        notices,
        state_directory=options.elastic.get("state_directory"),
        max_restarts=max_restarts,
    )
