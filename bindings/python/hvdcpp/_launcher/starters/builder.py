"""Builds a job from the options: what runs where, and the way to start its agents."""

from __future__ import annotations

import os
import resource
import shlex
import socket
from collections.abc import Mapping, Sequence

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import Host, merge_local_names
from hvdcpp._launcher.base.writer import notify
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.starters.local_starter import LocalStarter
from hvdcpp._launcher.supervision.job import Starter
from hvdcpp._launcher.supervision.logs import LogDirectory, Output
from hvdcpp._launcher.supervision.spec import JobSpec, resolve_command
from hvdcpp._settings import SETTINGS

# The other ranks wait for as long as a person at a debugger takes. The start timeout cannot be lifted.
_PATIENT_VARIABLES = {SETTINGS["stall_shutdown"].variable: "0", SETTINGS["start_timeout"].variable: "86400"}


class JobBuilder:
    """Builds a job for given hosts; an elastic run builds one for each restart. Raises LaunchError."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._command = resolve_command(options.command, options.setting("PATH"))
        self._logs = LogDirectory(options.log_directory) if options.log_directory else None

    def prepare(
        self, hosts: Sequence[Host], more_variables: Mapping[str, str] | None = None
    ) -> tuple[JobSpec, Starter]:
        """The parts of a job with a rank in every slot of `hosts`."""
        options = self._options
        local_name: str | None = socket.gethostname()
        if [host.name for host in hosts] != [local_name]:  # A job on this host alone needs no network.
            hosts, local_name = merge_local_names(hosts)
        if len(hosts) > 1 and options.value("backend") == "shm":
            raise UsageError(f"the shm backend cannot span {len(hosts)} hosts; use --backend auto")
        size = sum(host.slots for host in hosts)
        _allow_open_files(size)
        variables = {**options.variables(), **self._stdin_variables(size), **(more_variables or {})}
        starter: Starter
        if options.value("backend") == "mpi" or [host.name for host in hosts] != [local_name]:
            # Imported here, so that a job on one host does not pay for it.
            from hvdcpp._launcher.starters.mpi_starter import forwarded_variables, prepare_mpi_starter

            variables = {**forwarded_variables(os.environ), **variables}
            starter = mpi_starter = prepare_mpi_starter(options, hosts, local_name)
            if options.verbose:
                notify(shlex.join(mpi_starter.command))
        else:
            starter = LocalStarter()
            for flag in options.mpirun_flags:
                notify(f"{flag} has no effect: this job needs no mpirun (--backend mpi would use it)")
        if options.verbose:
            placement = ", ".join(f"{name}:{slots}" for name, slots in hosts)
            notify(f"running {shlex.join(self._command)} on {placement}")
        output = Output(options.shows_time, self._logs.prepare(size) if self._logs else ())
        spec = JobSpec(self._command, hosts, variables, options.grace_seconds, output, options.stdin_rank)
        return spec, starter

    def _stdin_variables(self, size: int) -> dict[str, str]:
        """What `--stdin-rank` sets, in a job of `size` ranks."""
        options = self._options
        if options.stdin_rank is None:
            return {}
        if options.stdin_rank >= size:
            problem = f"--stdin-rank: there is no rank {options.stdin_rank}; the last one is rank {size - 1}"
            if not options.elastic:
                raise UsageError(problem)
            notify(f"{problem}, so no rank reads the input for now")
        return {name: value for name, value in _PATIENT_VARIABLES.items() if not options.setting(name)}


def _allow_open_files(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 6 * ranks + 64
    if soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
