"""Runs hvdrun as a user would, on small scripts."""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from hvdcpp._launcher import cli
from support import mpi

HVDRUN = [sys.executable, "-m", "hvdcpp._launcher"]
PATIENCE = 30  # Seconds. It only tells a hang from no hang.
# The quick tier of tests has one MPI of each launcher family.
MPI_KINDS = [
    pytest.param(kind, marks=pytest.mark.slow if kind in ("openmpi4", "intel") else ()) for kind in mpi.KINDS
]

_PRELUDE = """\
import os, signal, socket, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["HOROVOD_RANK"])

def meet():
    Path(f"ready.{rank}").touch()
    while len(list(Path().glob("ready.*"))) < int(os.environ["HOROVOD_SIZE"]):
        time.sleep(0.01)

def report_lost(peer):
    address = "\\0" + os.environ["HVDCPP_REPORT_SOCKET"]
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(f"lost {rank} {peer}".encode(), address)

def detach_grandchild():
    command = ["sh", "-c", "trap '' TERM INT; sleep 100 &"]
    subprocess.run(command, start_new_session=True)

"""


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.01)


def read_until(fd, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([fd], [], [], PATIENCE)[0], seen
        chunk = os.read(fd, 4096)
        assert chunk, seen
        seen += chunk
    return seen


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def family(pid):
    """A process and its descendants, parents first, each with its name."""
    entries = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            start, _, rest = path.read_text().rpartition(")")
            entries[int(path.parent.name)] = start.partition("(")[2], int(rest.split()[1])
    found = [pid]
    for parent in found:
        found += [child for child, entry in entries.items() if entry[1] == parent]
    return {member: entries[member][0] for member in found}


def send_to_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Workspace:
    """A directory to run jobs in. Its processes are known by having it as their working directory."""

    def __init__(self, directory):
        self.directory = directory
        self._started = []

    def script(self, body):
        (self.directory / "rank.py").write_text(_PRELUDE + textwrap.dedent(body))
        return "rank.py"

    def start(self, *arguments, prefix=(), **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*prefix, *HVDRUN, *arguments]
        self._started.append(subprocess.Popen(command, cwd=self.directory, **{**streams, **options}))
        return self._started[-1]

    def run(self, *arguments, input=b"", **options):
        process = self.start(*arguments, stdin=subprocess.PIPE, **options)
        return finish(process, input)

    def await_meeting(self, size):
        wait_until(lambda: len(list(self.directory.glob("ready.*"))) == size)

    def processes(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "cwd") == str(self.directory):
                    found.append(int(entry.name))
        return found

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.wait()


def finish(process, input=None):
    outputs = process.communicate(input, timeout=PATIENCE)
    stdout, stderr = ((output or b"").decode(errors="surrogateescape") for output in outputs)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_here(*arguments):
    """hvdrun within this process, for command lines that start no job."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_code = cli.main(arguments)
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


def sorted_lines(done):
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.splitlines())


def last_line(done):
    return done.stderr.splitlines()[-1]


def only_line(done):
    """The message of a refusal, which must be a single line."""
    assert done.returncode != 0
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr
