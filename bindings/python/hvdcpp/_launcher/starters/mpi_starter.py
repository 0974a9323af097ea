"""Starts the agents of a job through mpirun, once it has been found and the hosts have been checked."""

from __future__ import annotations

import collections
import math
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.agent.protocol import STDERR, Link
from hvdcpp._launcher.base.errors import LaunchError, UsageError
from hvdcpp._launcher.base.handshake import SECRET_VARIABLE
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.base.topology import Topology
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.starters.mpi_flavors import Mpirun, MpirunRequest, find_mpirun
from hvdcpp._launcher.starters.placement import Location, receive_location, wrong_host
from hvdcpp._launcher.starters.preflight import HostInfo, Preflight, ProbeRequest, inspect_host
from hvdcpp._launcher.starters.rendezvous import Listener
from hvdcpp._launcher.starters.shield import block_signals
from hvdcpp._launcher.starters.ssh import Ssh
from hvdcpp._launcher.starters.start_limits import start_limits
from hvdcpp._launcher.supervision.job import Job
from hvdcpp._launcher.supervision.spec import working_directory
from hvdcpp._launcher.supervision.verdict import History, Verdict, quote
from hvdcpp._limits import Limits
from hvdcpp._machine import LOOPBACK, Endpoint, interface_addresses

_TAG = "[mpirun] "
_TAIL_LINES = 60
# mpirun gets this long to exit before it is killed, since it removes MPI's files as it exits.
_EXIT_SECONDS = 0.6


class MpiStarter:
    relays_stdin = True

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        listener: Listener,
        start_seconds: float,
        locations: Mapping[str, Location],
    ) -> None:
        """`locations` has every host of the job, by the job's name for it."""
        self.command = command
        self._environment = environment
        self._listener = listener
        self._start_seconds = start_seconds
        self._locations = {socket.gethostname(): Location.here(), **locations}
        self._mpirun: subprocess.Popen[bytes] | None = None
        self._tail: collections.deque[bytes] = collections.deque(maxlen=_TAIL_LINES)

    def start(self, job: Job) -> None:
        self._mpirun = subprocess.Popen(
            self.command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # SIGPIPE stays ignored. If hvdrun is killed, mpirun must survive the broken pipe and tidy up.
            restore_signals=False,
            preexec_fn=block_signals,
        )
        hosts = {slot.rank: slot.host for slot in job.unstarted_slots()}
        self._listener.start(lambda rank, link: start_thread(self._admit, job, rank, hosts[rank], link))
        start_thread(self._watch, self._mpirun, job)
        when = f"after {self._start_seconds:g} s; see --start-timeout"
        job.loop.call_later(self._start_seconds, self._check_started, job, when)

    def finish(self) -> None:
        self._listener.close()
        if self._mpirun:
            try:
                self._mpirun.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._mpirun.kill()
                # Open MPI 5 removes this directory last of all, so it is probably still there.
                shutil.rmtree(f"{tempfile.gettempdir()}/ompi.{self._mpirun.pid}", ignore_errors=True)

    def explain(self, history: History) -> Verdict | None:
        if not history.was_ended_from_outside():
            return None
        summary = f"{history.name(history.culprit())} was ended by mpirun or went down with its host"
        if leaver := history.first_early_leaver():
            summary = f"mpirun ended the job after {leaver} exited with code 0, maybe without MPI_Finalize"
        code = self._mpirun.returncode if self._mpirun else None
        return Verdict(code if code and code > 0 else 1, summary, self._last_output())

    def _admit(self, job: Job, rank: int, host: str, link: Link) -> None:
        location = receive_location(link)
        if location and (other := wrong_host(location, self._locations[host], self._locations)):
            summary = (
                f"mpirun started rank {rank} on {other}, but hvdrun had placed it on {host}. Take whatever "
                "moves ranks out of --mpi-args and MPI's variables; --verbose shows mpirun's command line"
            )
            job.loop.post(job.abort, Verdict(1, summary))
        job.loop.post(job.attach, rank, link)  # Once the job is ending, this dismisses the agent.

    def _watch(self, mpirun: subprocess.Popen[bytes], job: Job) -> None:
        reader = start_thread(self._read_output, mpirun, job)
        code = mpirun.wait()
        reader.join(0.1)  # An ssh that mpirun started may keep the pipe open.
        job.loop.post(self._check_started, job, f"when mpirun exited with code {code}")

    def _read_output(self, mpirun: subprocess.Popen[bytes], job: Job) -> None:
        assert mpirun.stdout
        stream = job.console.open_stream(STDERR, _TAG)
        with mpirun.stdout as output:
            for line in output:
                self._tail.append(_TAG.encode() + line.rstrip())
                # Once hvdrun is ending the job, mpirun only complains about that.
                if not job.is_stopping:
                    stream.feed(line)

    def _check_started(self, job: Job, when: str) -> None:
        if slots := job.unstarted_slots():
            hosts = ", ".join(dict.fromkeys(slot.host for slot in slots))
            note = f" (note that {limits})" if (limits := Limits.of().on_all()) else ""
            job.abort(Verdict(1, f"ranks on {hosts} had not started {when}{note}", self._last_output()))

    def _last_output(self) -> list[bytes]:
        return quote("mpirun's output", list(self._tail.copy()))


def prepare_mpi_starter(
    options: Options, hosts: Sequence[Host], local_name: str | None
) -> tuple[MpiStarter, Endpoint, dict[str, Topology]]:
    """The starter, a free port of rank 0's host at an address that the others reach, and the topologies.

    `local_name` is the one among `hosts` that means this host. Raises LaunchError.
    """
    mpirun = _require_mpirun()
    limits = start_limits(options, len(hosts))
    # ssh gives up first, because it can say why.
    ssh = Ssh(options.ssh_port, options.ssh_identity_file, math.ceil(0.7 * limits.preflight_seconds))
    remote = [host.name for host in hosts if host.name != local_name]
    listener = Listener("" if remote else LOOPBACK, size=sum(host.slots for host in hosts))

    found = {local_name: inspect_host(ProbeRequest((), (), 0))} if local_name else {}
    if remote:
        paths = {mpirun.path: f"MPI ({mpirun.description})", working_directory(): "the working directory"}
        preflight = Preflight(
            ssh, _own_addresses(options.interfaces), listener.port, paths, options.interfaces
        )
        try:
            found |= preflight.check(remote, limits.preflight_seconds)
        except LaunchError:
            listener.close()  # An elastic job goes on, and tries again.
            raise
    _refuse_aliases(found)

    addresses = list(dict.fromkeys(host.hvdrun_address for host in found.values() if host.hvdrun_address))
    where = [str(listener.port), *(addresses or [LOOPBACK])]
    environment = {**os.environ, **options.variables(), **ssh.variables(), SECRET_VARIABLE: listener.secret}
    invocation = mpirun.translate(
        MpirunRequest(
            program=helper_command("starters.placement", mpirun.rank_variable, *where),
            extra_arguments=options.mpi_arguments,
            hosts=hosts,
            own_address=addresses[0] if addresses else None,
            environment=environment,
            variable_names=[name for name in (SECRET_VARIABLE, "LD_LIBRARY_PATH") if name in environment],
            ssh_options=ssh.options(),
            interfaces=options.interfaces if remote else (),
            is_oversubscribed=_is_oversubscribed(hosts, found),
        )
    )
    command = [mpirun.path, *invocation.arguments]
    locations = {name: host.location for name, host in found.items()}
    environment = {**invocation.variables, **environment}
    # MPICH's -genvlist overlooks the last variable of the environment, so that must be one that nobody needs.
    environment.pop("_", None)
    environment["_"] = mpirun.path
    starter = MpiStarter(command, environment, listener, limits.start_seconds, locations)
    first = found[hosts[0].name]
    free = Endpoint(first.own_address or next(iter(addresses), LOOPBACK), first.free_port)
    return starter, free, _unshared_topologies(found)


def _require_mpirun() -> Mpirun:
    try:
        return find_mpirun()
    except LaunchError as error:
        raise LaunchError(f"host {socket.gethostname()} lacks the MPI that this job needs: {error}") from None


def _own_addresses(interfaces: Sequence[str]) -> list[str]:
    addresses = interface_addresses()
    if not interfaces:
        return [address for address in addresses.values() if not address.startswith("127.")] or [LOOPBACK]
    if chosen := [addresses[name] for name in interfaces if name in addresses]:
        return chosen
    wanted, present = " or ".join(interfaces), ", ".join(addresses)
    raise UsageError(f"host {socket.gethostname()} has no interface {wanted}; it has {present}")


def _refuse_aliases(found: Mapping[str, HostInfo]) -> None:
    names: dict[tuple[str, int], str] = {}
    for name, host in found.items():
        first = names.setdefault((host.location.kernel, host.location.network), name)
        if first != name:
            raise UsageError(f"{first} and {name} are the same host; list it once, with all its slots")


def _unshared_topologies(found: Mapping[str, HostInfo]) -> dict[str, Topology]:
    """Leaves out a host that shares CPUs with another, as containers on one machine may."""
    cpus = {
        name: [(host.location.kernel, cpu) for node in host.topology for core in node for cpu in core]
        for name, host in found.items()
    }
    users = collections.Counter(cpu for of_host in cpus.values() for cpu in of_host)
    return {name: host.topology for name, host in found.items() if all(users[cpu] == 1 for cpu in cpus[name])}


def _is_oversubscribed(hosts: Sequence[Host], found: Mapping[str, HostInfo]) -> bool:
    ranks: collections.Counter[str] = collections.Counter()
    for host in hosts:
        ranks[found[host.name].location.kernel] += host.slots
    return any(ranks[host.location.kernel] > host.cores for host in found.values())
