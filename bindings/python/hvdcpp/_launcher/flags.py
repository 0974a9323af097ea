"""The table of hvdrun's flags, and the parsers of their values."""

from __future__ import annotations

import math
import os
import re
import shlex
from typing import Callable, NamedTuple

from .hosts import parse_host_list, read_hostfile

BACKENDS = ("auto", "shm", "mpi")


class Flag(NamedTuple):
    """A row of the table.

    `parse` raises ValueError with what it expected; a flag without one is a switch. The value goes
    to the field of `Options` named `field`, and to the ranks as `variable`.
    """

    names: tuple[str, ...]
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] | None = None
    field: str | None = None
    variable: str | None = None
    repeats: bool = False


def _whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return parse


def _amount(text: str, unit: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError(f"expected a number of {unit} such as 30 or 0.5, got {text!r}")
    return float(text)


def _seconds(text: str) -> float:
    seconds = _amount(text, "seconds")
    return int(seconds) if seconds.is_integer() else seconds


def parse_timeout(text: str) -> float:
    if (seconds := _seconds(text)) == 0:
        raise ValueError(f"expected more than 0 seconds, got {text!r}")
    return seconds


def _mebibytes_as_bytes(text: str) -> int:
    return int(_amount(text, "MiB") * 2**20)


def parse_backend(text: str) -> str:
    if text not in BACKENDS:
        raise ValueError(f"expected one of {', '.join(BACKENDS)}, got {text!r}")
    return text


def _export(text: str) -> list[tuple[str, str]]:
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"expected NAME or NAME=VALUE, got {text!r}")
    if has_value:
        return [(name, value)]
    # Launch scripts list variables that only some sites set, and mpirun lets them.
    return [(name, os.environ[name])] if name in os.environ else []


def _interfaces(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"\w[\w.:-]*", name, re.ASCII) for name in names):
        raise ValueError(f"expected names such as eth0,eth1, got {text!r}")
    return names


def _existing_file(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ValueError(f"no such file: {text!r}")
    return path


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(f"a quote or an escape is not closed in {text!r}") from None


# fmt: off
FLAGS: dict[str, tuple[Flag, ...]] = {
    "job": (
        Flag(("-np", "-n", "--num-proc"), "number of ranks (default with hosts: one for each slot)",
             "N", _whole_number(1, 1 << 20), field="size"),
        Flag(("-x",), "give every rank this variable; repeats",
             "NAME[=VALUE]", _export, field="exports", repeats=True),
        Flag(("--start-timeout",), "how long ranks may take to start and meet",
             "SECONDS", parse_timeout, variable="HOROVOD_START_TIMEOUT"),
        Flag(("--grace-period",), "how long ranks get to end after SIGTERM (default: 10)",
             "SECONDS", _seconds, field="grace_seconds"),
    ),
    "hosts": (
        Flag(("-H", "--hosts"), "hosts and their slots, filled in order",
             "HOST:N,...", parse_host_list, field="hosts"),
        Flag(("-hostfile", "--hostfile"), "the same from a file, with lines such as 'a slots=2'",
             "FILE", read_hostfile, field="hostfile_hosts"),
        Flag(("-p", "--ssh-port"), "ssh port of the hosts",
             "PORT", _whole_number(1, 65535), field="ssh_port"),
        Flag(("-i", "--ssh-identity-file"), "ssh key for the hosts",
             "FILE", _existing_file, field="ssh_identity_file"),
        Flag(("--network-interface", "--network-interfaces"), "interfaces for traffic between hosts",
             "NAME,...", _interfaces, field="interfaces", repeats=True),
        Flag(("--mpi-args",), "more arguments for mpirun, as one string",
             "ARGS", _words, field="mpi_arguments", repeats=True),
    ),
    "runtime": (
        Flag(("--backend",), "auto (shared memory within a host, MPI between hosts), shm or mpi",
             "NAME", parse_backend, variable="HVDCPP_BACKEND"),
        Flag(("--mpi",), "the same as --backend mpi", field="wants_mpi"),
        Flag(("--fusion-threshold-mb",), "largest fused request; 0 turns fusion off",
             "MIB", _mebibytes_as_bytes, variable="HOROVOD_FUSION_THRESHOLD"),
        Flag(("--cache-capacity",), "requests that negotiation remembers; 0 turns the cache off",
             "N", _whole_number(0), variable="HOROVOD_CACHE_CAPACITY"),
    ),
    "information": (
        Flag(("--verbose",), "say what is started where", field="verbose"),
        Flag(("-cb", "--check-build"), "show which backends and libraries are found", field="check_build"),
        Flag(("-v", "--version"), "show the version", field="show_version"),
        Flag(("-h", "--help"), "show this help", field="show_help"),
    ),
}
# fmt: on
