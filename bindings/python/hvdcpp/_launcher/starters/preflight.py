"""Checks all hosts at once before mpirun runs, since mpirun's own errors are late and name no cause."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from hvdcpp import __version__
from hvdcpp._helpers import PACKAGE_DIRECTORY, SCRIPT, helper_command
from hvdcpp._launcher.agent.processes import die_with_parent
from hvdcpp._launcher.errors import LaunchError
from hvdcpp._launcher.starters.probe import FACTS_MARK, VERSION_MARK, Facts, Question
from hvdcpp._launcher.starters.ssh import Ssh

_TIMEOUT_SECONDS = 8
_SSH_FAILED = 255
_NOT_EXECUTABLE = (126, 127)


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
        self._question = Question(list(paths), addresses, port)

    def check(self, hosts: Sequence[str]) -> dict[str, Facts]:
        """The facts of each host, or one BadHostsError that names every bad host."""
        if not shutil.which("ssh"):
            raise LaunchError(f"cannot reach {hosts[0]}: there is no ssh on PATH; install an OpenSSH client")
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        facts: dict[str, Facts] = {}
        problems: dict[str, str] = {}
        with contextlib.ExitStack() as cleanup:
            probes = {host: self._start_probe(host, cleanup) for host in hosts}
            for host, probe in probes.items():
                try:
                    facts[host] = self._accept(_read_facts(probe, deadline))
                except _HostError as error:
                    problems[host] = str(error)
        if problems:
            raise BadHostsError(problems)
        return facts

    def _start_probe(self, host: str, cleanup: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        # An interpreter from an environment module needs this variable to start at all.
        libraries = os.environ.get("LD_LIBRARY_PATH")
        remote = ["env", f"LD_LIBRARY_PATH={libraries}"] if libraries else []
        remote += helper_command("starters.probe")
        reader, writer = os.pipe()
        with open(reader, "rb") as question:
            with open(writer, "w") as sink:
                json.dump(self._question, sink)
            probe = subprocess.Popen(
                ["ssh", *self._ssh.options(), "-T", "--", host, shlex.join(remote)],
                env={**os.environ, **self._ssh.variables()},
                stdin=question,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=die_with_parent(signal.SIGKILL),
            )
        cleanup.enter_context(probe)
        cleanup.callback(probe.kill)
        return probe

    def _accept(self, facts: Facts) -> Facts:
        if facts.missing_paths:
            path = facts.missing_paths[0]
            raise _HostError(f"lacks {self._paths[path]}, {path}; every host needs it at that path")
        if self._interfaces and not set(self._interfaces) & set(facts.interfaces):
            raise _HostError(
                f"has no interface {' or '.join(self._interfaces)}; it has {', '.join(facts.interfaces)}"
            )
        if facts.hvdrun_address is None:
            raise _HostError(
                f"cannot connect back to this host ({', '.join(self._question.addresses)}, port "
                f"{self._question.port}); allow TCP between the hosts, or give --network-interface"
            )
        return facts


def _read_facts(probe: subprocess.Popen[bytes], deadline: float) -> Facts:
    # Once the time is up, only those that have already answered are heard.
    timeout = max(deadline - time.monotonic(), 0 if probe.poll() is None else 0.1)
    try:
        stdout, stderr = (output.decode(errors="replace") for output in probe.communicate(timeout=timeout))
    except subprocess.TimeoutExpired:
        raise _HostError(f"is unreachable: no answer over ssh within {_TIMEOUT_SECONDS} s") from None

    version = _marked_line(stdout, VERSION_MARK)
    if version not in (None, __version__):
        raise _HostError(f"has hvdcpp {version}, and this host has {__version__}; install one version on all")
    if answer := _marked_line(stdout, FACTS_MARK):
        return Facts(*json.loads(answer))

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
