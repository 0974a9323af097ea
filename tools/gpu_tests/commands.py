"""Runs a command under a time limit, and ends all that it started."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_tests import ROOT
from gpu_tests.report import Report
from hvdcpp._launcher.base import processes

# How long a command has after SIGINT to end its ranks itself. What is left is then killed.
GRACE_SECONDS = 5
_POLL_SECONDS = 0.1


class StoppedError(Exception):
    """The run has got a signal, or has reached its time limit."""

    def __init__(self, reason: str, exit_code: int) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


@dataclass(frozen=True)
class Finished:
    # None if the command was stopped at its own limit.
    exit_code: int | None
    output: str

    def tail(self, lines: int) -> str:
        return "\n".join(self.output.rstrip().splitlines()[-lines:])


class GrowingFile:
    """A file that a command writes. Unlike a pipe, it has an end even while a stray process holds it."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self._position = 0

    def new_lines(self) -> list[str]:
        """The whole lines that have come since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._position)
            whole, newline, _partial = file.read().rpartition(b"\n")
        self._position += len(whole + newline)
        return whole.decode(errors="replace").split("\n") if newline else []


class Commands:
    def __init__(self, report: Report, limit: float, environment: Mapping[str, str]) -> None:
        self._report = report
        self._limit = limit
        self._deadline = time.monotonic() + limit
        self._signal: signal.Signals | None = None
        self.environment = dict(environment)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signal = self._signal or signal.Signals(number)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _check(self) -> None:
        if self._signal is not None:
            raise StoppedError(f"Stopped by {self._signal.name}.", 128 + self._signal)
        if self.seconds_left() <= 0:
            raise StoppedError(f"Stopped at the limit of {self._limit:g} s, which --limit sets.", 1)

    def run(
        self,
        command: Sequence[object],
        limit: float,
        variables: Mapping[str, str] | None = None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> Finished:
        """Its output goes to the log. `on_poll` is called often while it runs, and once afterwards."""
        self._check()
        words = list(map(str, command))
        self._report.log(f"$ {shlex.join(words)}")
        deadline = time.monotonic() + limit
        # The folder also takes the temporary files that a killed rank cannot remove.
        with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
            output = GrowingFile(Path(folder, "output"))

            def poll() -> None:
                on_poll()
                for line in output.new_lines():
                    self._report.log(line)

            try:
                with processes.leaving_nothing_behind():
                    process = self._start(words, {"TMPDIR": folder, **(variables or {})}, output.path)
                    exit_code = self._wait(process, deadline, poll)
            finally:
                poll()
            return Finished(exit_code, output.path.read_text(errors="replace"))

    def _start(self, words: list[str], variables: Mapping[str, str], output: Path) -> subprocess.Popen[bytes]:
        with output.open("ab") as file:
            return subprocess.Popen(
                words,
                cwd=ROOT,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Signals from the terminal come to this process alone.
                preexec_fn=processes.die_with_parent(signal.SIGINT),
            )

    def _wait(
        self, process: subprocess.Popen[bytes], deadline: float, poll: Callable[[], None]
    ) -> int | None:
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL_SECONDS)
                poll()
                self._check()
            self._check()
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
