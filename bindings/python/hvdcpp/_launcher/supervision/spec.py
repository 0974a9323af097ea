"""What runs where, and with which variables."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from hvdcpp._launcher.agent.protocol import STDERR, StartRank
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.supervision.logs import Output, timestamp
from hvdcpp._launcher.supervision.unjoined import UnjoinedNotice

_SKIP_BREAKPOINTS = {"PYTHONBREAKPOINT": "hvdcpp._breakpoint.skip"}


class Slot(NamedTuple):
    """The place of one rank. Its cross group is the ranks that have the same local rank."""

    host: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    def variables(self) -> dict[str, str]:
        numbers = {name: value for name, value in self._asdict().items() if name != "host"}
        return {
            "HOROVOD_HOSTNAME": self.host,
            **{f"HOROVOD_{name.upper()}": str(value) for name, value in numbers.items()},
        }

    def torchrun_variables(self, host_names: Sequence[str]) -> dict[str, str]:
        numbers = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": host_names.index(self.host),
            "GROUP_WORLD_SIZE": len(host_names),
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.size,
        }
        return {name: str(number) for name, number in numbers.items()}


def assign_slots(hosts: Sequence[Host]) -> list[Slot]:
    """One rank for every slot, filling the hosts in order."""
    size = sum(host.slots for host in hosts)
    cross_sizes = collections.Counter(local_rank for host in hosts for local_rank in range(host.slots))
    cross_ranks: collections.Counter[int] = collections.Counter()
    slots: list[Slot] = []
    for host in hosts:
        for local_rank in range(host.slots):
            cross = cross_ranks[local_rank], cross_sizes[local_rank]
            slots.append(Slot(host.name, len(slots), size, local_rank, host.slots, *cross))
            cross_ranks[local_rank] += 1
    return slots


class JobSpec:
    """All that is fixed about a job before it starts."""

    def __init__(
        self,
        command: Sequence[str],
        hosts: Sequence[Host],
        variables: Mapping[str, str],
        grace_seconds: float,
        output: Output,
        stdin_rank: int | None = None,
        store_port: int | None = None,
        unjoined: UnjoinedNotice | None = None,
        cpus: Sequence[Sequence[int]] = (),
        inherited: Mapping[str, str] | None = None,
    ) -> None:
        """`store_port` is given under --as-torchrun. `cpus` has those of each rank, or is empty.

        `inherited` is what the ranks get of hvdrun's own environment, if they are not its descendants.
        """
        self.command = list(command)
        self.slots = assign_slots(hosts)
        self.directory = working_directory()
        self.grace_seconds = grace_seconds
        self.output = output
        self.stdin_rank = stdin_rank or 0
        self.unjoined = unjoined
        self._store_port = store_port
        self._cpus = cpus
        self._host_names = [host.name for host in hosts]
        # Once the user has chosen a rank to debug, a breakpoint() on another one must not end the job.
        self._variables_without_stdin = {} if stdin_rank is None else _SKIP_BREAKPOINTS
        self._variables = {
            **(inherited or {}),
            **_terminal_variables(
                tag_width=len(self.tag(0, STDERR)) + (len(timestamp()) if output.shows_time else 0)
            ),
            "PYTHONUNBUFFERED": "1",
            **variables,
            "HVDCPP_JOB_ID": os.urandom(16).hex(),
        }

    def tag(self, rank: int, kind: int) -> str:
        """What each line of a rank's STDOUT or STDERR starts with."""
        return f"[{rank}]".ljust(len(f"[{len(self.slots) - 1}] "))

    def start_message(self, rank: int, relays_stdin: bool) -> StartRank:
        stdin: Literal["inherit", "relay"] = "relay" if relays_stdin else "inherit"
        variables = {**self._variables, **self.slots[rank].variables()}
        if self._store_port:
            variables |= self.slots[rank].torchrun_variables(self._host_names)
        if rank != self.stdin_rank:
            variables |= self._variables_without_stdin
        return StartRank(
            self.command,
            self.directory,
            variables,
            stdin if rank == self.stdin_rank else "empty",
            store_port=self._store_port if rank == 0 else None,
            python_patience=self.unjoined.patience() if self.unjoined else None,
            cpus=self._cpus[rank] if self._cpus else (),
        )


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise LaunchError("the working directory no longer exists; change to another one") from None


def resolve_command(words: Sequence[str], search_path: str | None, adds_python: bool = True) -> list[str]:
    """Put hvdrun's interpreter before a Python script, and refuse a command that cannot run."""
    program = words[0]
    if adds_python and program.endswith(".py") and os.path.isfile(program):
        return [sys.executable, *words]
    if shutil.which(program, path=search_path):
        return list(words)
    if os.path.isdir(program):
        raise LaunchError(f"{program!r} is a directory; name a script or a command", exit_code=126)
    if os.path.exists(program):
        hint = f"run it as './{program}'" if os.access(program, os.X_OK) else "name its interpreter first"
        raise LaunchError(f"{program!r} is a file but not a command; {hint}", exit_code=126)
    if program.endswith(".py") or os.sep in program:
        raise LaunchError(f"no such file: {program!r} (in {working_directory()})", exit_code=127)
    raise LaunchError(f"command not found on PATH: {program!r}", exit_code=127)


def _terminal_variables(tag_width: int) -> dict[str, str]:
    """Ranks write to pipes, so progress bars cannot ask the terminal for their width."""
    with contextlib.suppress(OSError):
        size = os.get_terminal_size(STDERR)
        if size.columns > tag_width:
            return {"COLUMNS": str(size.columns - tag_width), "LINES": str(size.lines)}
    return {}
