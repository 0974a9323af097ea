"""Runs the host discovery script, again and again.

It runs under a helper process of its own, because hvdrun kills every process that appeared during an
attempt when that attempt ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.base import processes
from hvdcpp._launcher.base.hosts import Host, merge_local_names, parse_host_list
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.starters.ssh import CONNECT_SECONDS, Ssh
from hvdcpp._launcher.supervision.verdict import signal_name

_INTERVAL_SECONDS = 1.0
_SCRIPT_SECONDS = 60
_LOGINS_AT_ONCE = 64
_MAX_OUTPUT_BYTES = 1 << 20
_POLL_SECONDS = 0.02


class Result(NamedTuple):
    """The result of one run of the script."""

    hosts: Sequence[Host]
    unreachable: Mapping[str, str]  # The other names that it printed, with what ssh said.
    failure: str = ""  # Why the run failed, as the rest of a sentence that starts with "the script".


class Discovery:
    """Calls `on_result`, on another thread, after each run."""

    def __init__(
        self, script: str, default_slots: int, ssh: Ssh, on_result: Callable[[Result], None]
    ) -> None:
        self._helper = subprocess.Popen(
            helper_command("elastic.discovery", script, str(default_slots), json.dumps(ssh)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Signals from the terminal go to hvdrun alone.
        )
        self._is_closed = False
        start_thread(self._read_results, on_result)

    def close(self) -> None:
        assert self._helper.stdin
        self._is_closed = True
        self._helper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._helper.wait(1)

    def _read_results(self, on_result: Callable[[Result], None]) -> None:
        assert self._helper.stdout
        with self._helper.stdout as lines:
            for line in lines:
                hosts, *rest = json.loads(line)
                on_result(Result([Host(*host) for host in hosts], *rest))
        if not self._is_closed:
            on_result(Result((), {}, "no longer runs: the process that ran it was killed"))


def parse_hosts(output: bytes, default_slots: int) -> list[Host]:
    """A host that is printed twice counts once. Raises ValueError."""
    hosts: dict[str, Host] = {}
    for line in output.decode("utf-8-sig", errors="replace").splitlines():
        for entry in filter(None, map(str.strip, line.partition("#")[0].split(","))):
            (host,) = parse_host_list(entry)
            if host.name.isdigit():  # A count or a status code, which ssh would take for an address.
                raise ValueError(f"expected HOST or HOST:SLOTS, got {entry!r}")
            slots = default_slots if entry == host.name else host.slots
            hosts.setdefault(host.name.lower(), Host(host.name, slots))
    return list(hosts.values())


def main(script: str, default_slots: str, ssh: str) -> None:
    """The helper process. It prints a line for each run, and leaves when its standard input ends."""
    finder = _HostFinder(script, int(default_slots), Ssh(*json.loads(ssh)))
    with contextlib.suppress(BrokenPipeError):
        while True:
            due = time.monotonic() + _INTERVAL_SECONDS
            with processes.leaving_nothing_behind():
                result = finder.find()
            with open(sys.stdout.fileno(), "w", closefd=False) as results:
                print(json.dumps(result), file=results)
            _sleep_or_leave(max(0, due - time.monotonic()))


class _HostFinder:
    """Runs the script, and accepts a new name only once ssh can log in to it.

    Until then the name may be a host that still boots, or a word of an error message.
    """

    def __init__(self, script: str, default_slots: int, ssh: Ssh) -> None:
        # A shell would not find a file that is given as `./my hosts.sh` or as plain `hosts.sh`.
        self._command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
        self._default_slots = default_slots
        self._ssh = ssh
        self._known: set[str] = set()

    def find(self) -> Result:
        try:
            hosts, local_name = merge_local_names(parse_hosts(self._run_script(), self._default_slots))
        except ValueError as error:
            return Result((), {}, f"printed something that is no host ({error})")
        except OSError as error:
            return Result((), {}, f"could not be run ({error})")
        except _CommandError as error:
            return Result((), {}, str(error))
        new = [host.name for host in hosts if host.name != local_name and host.name not in self._known]
        unreachable = {}
        for start in range(0, len(new), _LOGINS_AT_ONCE):
            unreachable.update(self._try_logins(new[start : start + _LOGINS_AT_ONCE]))
        hosts = [host for host in hosts if host.name not in unreachable]
        self._known = {host.name for host in hosts}
        return Result(hosts, unreachable)

    def _run_script(self) -> bytes:
        return _Command(["/bin/sh", "-c", self._command], _SCRIPT_SECONDS).output()

    def _try_logins(self, names: Sequence[str]) -> dict[str, str]:
        ssh = ["env", *map("=".join, self._ssh.variables().items()), "ssh", *self._ssh.options(), "-T", "--"]
        logins = {name: _Command([*ssh, name, "true"], CONNECT_SECONDS + 2) for name in names}
        problems = {}
        for name, login in logins.items():
            try:
                login.output()
            except _CommandError as error:
                problems[name] = f"ssh {error}"
        return problems


class _CommandError(Exception):
    """What went wrong, as the rest of a sentence that starts with the command's name."""


class _Command:
    def __init__(self, words: Sequence[str], time_limit: float) -> None:
        self._time_limit = time_limit
        self._deadline = time.monotonic() + time_limit
        # The output goes to files, since a process that the command leaves behind would hold a pipe open.
        self._stdout, self._stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
        self._process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=self._stdout, stderr=self._stderr
        )

    def output(self) -> bytes:
        """Wait for the command, and return its standard output. Call this only once."""
        try:
            if code := self._wait():
                errors = os.pread(self._stderr, _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
                last_words = errors.strip().rpartition("\n")[2][:200]
                ending = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
                raise _CommandError(ending + (f", saying {last_words!r}" if last_words else ""))
            return os.pread(self._stdout, _MAX_OUTPUT_BYTES, 0)
        finally:
            os.close(self._stdout)
            os.close(self._stderr)

    def _wait(self) -> int:
        while True:
            code = self._process.poll()
            if max(os.fstat(fd).st_size for fd in (self._stdout, self._stderr)) > _MAX_OUTPUT_BYTES:
                raise _CommandError(f"printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
            if code is not None:
                return code
            if time.monotonic() > self._deadline:
                raise _CommandError(f"did not end within {self._time_limit} s")
            _sleep_or_leave(_POLL_SECONDS)


def _sleep_or_leave(seconds: float) -> None:
    if select.select([sys.stdin], [], [], seconds)[0]:
        sys.exit()
