"""Checks all hosts at once before mpirun runs, since mpirun's own errors come late and name no cause.

hvdrun runs this module over ssh on each host, as a probe that answers one request.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdcpp import __version__
from hvdcpp._helpers import PACKAGE_DIRECTORY, SCRIPT, helper_command
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.base.processes import die_with_parent
from hvdcpp._launcher.base.topology import Topology, bindable_topology
from hvdcpp._launcher.starters.placement import Location
from hvdcpp._launcher.starters.ssh import Ssh
from hvdcpp._machine import free_port, interface_addresses, usable_cores

# Login scripts print too, so the answers are marked. Every version must keep the first mark.
_VERSION_MARK = "hvdcpp-version:"
_ANSWER_MARK = "hvdcpp-answer:"

_CONNECT_SECONDS = 2
_SSH_FAILED = 255
_NOT_EXECUTABLE = (126, 127)


class ProbeRequest(NamedTuple):
    paths: Sequence[str]
    addresses: Sequence[str]
    port: int


class HostInfo(NamedTuple):
    location: Location
    cores: int
    topology: Topology
    interfaces: Sequence[str]
    missing_paths: Sequence[str]
    hvdrun_address: str | None
    own_address: str | None  # That from which it has reached hvdrun.
    free_port: int


def main() -> None:
    """The probe, which ssh runs on each host: read a request from stdin, and print the answer."""
    print(f"\n{_VERSION_MARK}{__version__}", flush=True)
    print(_ANSWER_MARK + json.dumps(inspect_host(ProbeRequest(*json.load(sys.stdin)))))


def inspect_host(request: ProbeRequest) -> HostInfo:
    hvdrun_address, own_address = _first_to_answer(request.addresses, request.port) or (None, None)
    return HostInfo(
        location=Location.here(),
        cores=usable_cores(),
        topology=bindable_topology(),
        interfaces=list(interface_addresses()),
        missing_paths=[path for path in request.paths if not os.path.exists(path)],
        hvdrun_address=hvdrun_address,
        own_address=own_address,
        free_port=free_port(),
    )


def _first_to_answer(addresses: Sequence[str], port: int) -> tuple[str, str] | None:
    """That address, and the one at this end of the connection."""
    answers: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()

    def try_address(address: str) -> None:
        answer = None
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address, port), _CONNECT_SECONDS) as link,
        ):
            answer = address, link.getsockname()[0]
        answers.put(answer)

    for address in addresses:
        start_thread(try_address, address)
    return next(filter(None, (answers.get() for _ in addresses)), None)


class _HostError(Exception):
    """What is wrong with a host, worded to follow its name."""


class BadHostsError(LaunchError):
    """`problems` says what is wrong with each host, worded to follow its name."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        first, *others = problems
        more = f" (also failing: {', '.join(others)})" if others else ""
        super().__init__(f"host {first} {problems[first]}{more}")
        self.problems = problems


class Preflight:
    """`addresses` and `port` are where hvdrun listens; `paths` maps what hosts need to its description."""

    def __init__(
        self,
        ssh: Ssh,
        addresses: Sequence[str],
        port: int,
        paths: Mapping[str, str],
        interfaces: Sequence[str],
    ) -> None:
        self._ssh = ssh
        self._paths = paths
        self._interfaces = interfaces
        self._request = ProbeRequest(list(paths), addresses, port)

    def check(self, hosts: Sequence[str], seconds: float) -> dict[str, HostInfo]:
        """What each host answered. Raises one BadHostsError that names every bad host."""
        if not shutil.which("ssh"):
            raise LaunchError(f"cannot reach {hosts[0]}: there is no ssh on PATH; install an OpenSSH client")
        found: dict[str, HostInfo] = {}
        problems: dict[str, str] = {}
        with contextlib.ExitStack() as cleanup:
            probes = {host: self._start_probe(host, cleanup) for host in hosts}
            deadline = time.monotonic() + seconds
            for host, probe in probes.items():
                try:
                    found[host] = self._accept(_read_answer(probe, deadline))
                except subprocess.TimeoutExpired:
                    problems[host] = (
                        f"is unreachable: no answer over ssh within {seconds:g} s; see --start-timeout"
                    )
                except _HostError as error:
                    problems[host] = str(error)
        if problems:
            raise BadHostsError(problems)
        return found

    def _start_probe(self, host: str, cleanup: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        # An interpreter from an environment module needs this variable to start at all.
        libraries = os.environ.get("LD_LIBRARY_PATH")
        remote = ["env", f"LD_LIBRARY_PATH={libraries}"] if libraries else []
        remote += helper_command("starters.preflight")
        reader, writer = os.pipe()
        with open(reader, "rb") as request:
            with open(writer, "w") as sink:
                json.dump(self._request, sink)
            probe = subprocess.Popen(
                ["ssh", *self._ssh.options(), "-T", "--", host, shlex.join(remote)],
                env={**os.environ, **self._ssh.variables()},
                stdin=request,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=die_with_parent(signal.SIGKILL),
            )
        cleanup.enter_context(probe)
        cleanup.callback(probe.kill)
        return probe

    def _accept(self, info: HostInfo) -> HostInfo:
        if info.missing_paths:
            path = info.missing_paths[0]
            raise _HostError(f"lacks {self._paths[path]}, {path}; every host needs it at that path")
        if self._interfaces and not set(self._interfaces) & set(info.interfaces):
            raise _HostError(
                f"has no interface {' or '.join(self._interfaces)}; it has {', '.join(info.interfaces)}"
            )
        if info.hvdrun_address is None:
            raise _HostError(
                f"cannot connect back to this host ({', '.join(self._request.addresses)}, port "
                f"{self._request.port}); allow TCP between the hosts, or give --network-interface"
            )
        return info


def _read_answer(probe: subprocess.Popen[bytes], deadline: float) -> HostInfo:
    # Once the deadline has passed, only the probes that have already exited are read.
    timeout = max(deadline - time.monotonic(), 0 if probe.poll() is None else 0.1)
    stdout, stderr = (output.decode(errors="replace") for output in probe.communicate(timeout=timeout))

    version = _marked_line(stdout, _VERSION_MARK)
    if version not in (None, __version__):
        raise _HostError(f"has hvdcpp {version}, and this host has {__version__}; install one version on all")
    if answer := _marked_line(stdout, _ANSWER_MARK):
        location, *rest = json.loads(answer)
        return HostInfo(Location(*location), *rest)

    reason = stderr.strip().splitlines()[-1].strip() if stderr.strip() else f"exit code {probe.returncode}"
    if probe.returncode == _SSH_FAILED:
        raise _HostError(f"is unreachable ({reason}); ssh must log in there without a prompt")
    if probe.returncode in _NOT_EXECUTABLE:
        raise _HostError(f"cannot run {sys.executable} ({reason}); install Python and hvdcpp at that path")
    if SCRIPT in reason or "No module named 'hvdcpp" in reason:
        raise _HostError(f"does not have hvdcpp in {PACKAGE_DIRECTORY}; install version {__version__} there")
    raise _HostError(f"cannot run hvdcpp: {reason}")


def _marked_line(output: str, mark: str) -> str | None:
    return next((line[len(mark) :] for line in output.splitlines() if line.startswith(mark)), None)
