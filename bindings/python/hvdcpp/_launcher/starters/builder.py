"""Builds a job from the options: what runs where, and the way to start its agents."""

from __future__ import annotations

import os
import shlex
import socket
from collections.abc import Mapping, Sequence

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import Host, merge_local_names
from hvdcpp._launcher.base.topology import Cpus, bindable_topology, format_cpu_list
from hvdcpp._launcher.base.writer import notify
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.starters import torchrun
from hvdcpp._launcher.starters.binding import bind_ranks
from hvdcpp._launcher.starters.environment import forwarded_variables
from hvdcpp._launcher.starters.local_starter import LocalStarter
from hvdcpp._launcher.supervision.job import Starter
from hvdcpp._launcher.supervision.logs import LogDirectory, Output
from hvdcpp._launcher.supervision.spec import JobSpec, resolve_command
from hvdcpp._launcher.supervision.unjoined import UnjoinedNotice
from hvdcpp._machine import LOOPBACK, Endpoint, allow_open_files, free_port
from hvdcpp._settings import SETTINGS

# The other ranks wait for as long as a person at a debugger takes. The start timeout cannot be lifted.
_PATIENT_VARIABLES = {SETTINGS["stall_shutdown"].variable: "0", SETTINGS["start_timeout"].variable: "86400"}


class JobBuilder:
    """Builds a job for given hosts; an elastic run builds one for each restart. Raises LaunchError."""

    def __init__(self, options: Options) -> None:
        self._options = options
        search_path = options.setting("PATH")
        self._command = resolve_command(options.command, search_path, not options.torchrun.get("no_python"))
        self._unjoined = None
        log_level = options.setting(SETTINGS["log_level"].variable) or ""
        if not options.real_gloo and log_level.upper() not in ("ERROR", "FATAL"):
            self._unjoined = UnjoinedNotice(self._command, search_path, expects_hook=options.as_torchrun)
        self._logs = LogDirectory(options.log_directory) if options.log_directory else None

    def prepare(
        self, hosts: Sequence[Host], more_variables: Mapping[str, str] | None = None, restarts: int = 0
    ) -> tuple[JobSpec, Starter]:
        """The parts of a job with a rank in every slot of `hosts`."""
        options = self._options
        local_name: str | None = socket.gethostname()
        if [host.name for host in hosts] != [local_name]:  # A job on this host alone needs no network.
            hosts, local_name = merge_local_names(hosts)
        if len(hosts) > 1 and options.value("backend") == "shm":
            raise UsageError(f"the shm backend cannot span {len(hosts)} hosts; use --backend auto")
        size = sum(host.slots for host in hosts)
        allow_open_files(size)
        variables = {**options.variables(), **self._stdin_variables(size), **(more_variables or {})}
        starter: Starter
        free: Endpoint | None = None
        inherited: Mapping[str, str] = {}
        if options.value("backend") in ("mpi", "ccl") or [host.name for host in hosts] != [local_name]:
            # Imported here, so that a job on one host does not pay for it.
            from hvdcpp._launcher.starters.mpi_starter import prepare_mpi_starter

            inherited = forwarded_variables(os.environ, options.mpi_arguments)
            mpi_starter, free, topologies = prepare_mpi_starter(options, hosts, local_name)
            starter = mpi_starter
            if options.verbose:
                notify(shlex.join(mpi_starter.command))
        else:
            starter, topologies = LocalStarter(), {hosts[0].name: bindable_topology()}
            for flag in options.mpirun_flags:
                notify(f"{flag} has no effect: this job needs no mpirun (--backend mpi would use it)")
        cpus = bind_ranks(options, hosts, topologies)
        if options.verbose:
            placement = ", ".join(f"{name}:{slots}" for name, slots in hosts)
            notify(f"running {shlex.join(self._command)} on {placement}")
            for rank, own in enumerate(cpus):
                if own:
                    notify(f"binding rank {rank} to CPU{'s' if len(own) > 1 else ''} {format_cpu_list(own)}")
        store = None
        if options.as_torchrun:
            store = torchrun.store_endpoint(options, hosts, free or Endpoint(LOOPBACK, free_port()))
            variables = {**torchrun.common_variables(options, store, restarts), **variables}
        return self._spec(hosts, variables, inherited, store, cpus), starter

    def _spec(
        self,
        hosts: Sequence[Host],
        variables: Mapping[str, str],
        inherited: Mapping[str, str],
        store: Endpoint | None,
        cpus: Sequence[Cpus],
    ) -> JobSpec:
        options, size = self._options, sum(host.slots for host in hosts)
        return JobSpec(
            self._command,
            hosts,
            variables,
            options.grace_seconds,
            Output(options.shows_time, self._logs.prepare(size) if self._logs else ()),
            options.stdin_rank,
            store_port=store.port if store else None,
            unjoined=self._unjoined if size > 1 else None,
            cpus=cpus,
            inherited=inherited,
        )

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
