"""Starts the agents of a job through mpirun."""

from __future__ import annotations

import collections
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from hvdcpp._launcher.agent.protocol import STDERR
from hvdcpp._launcher.starters.listener import Listener
from hvdcpp._launcher.supervision.job import Job
from hvdcpp._launcher.supervision.loop import start_thread
from hvdcpp._launcher.supervision.verdict import History, Verdict, quote

_TAG = "[mpirun] "
_TAIL_LINES = 60
# mpirun removes MPI's files as it exits.
_EXIT_SECONDS = 0.6


class MpiStarter:
    relays_stdin = True

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], listener: Listener, start_seconds: float
    ) -> None:
        self.command = command
        self._environment = environment
        self._listener = listener
        self._start_seconds = start_seconds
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
            # If hvdrun is killed, mpirun must outlive this pipe: it ends with the agents, and tidies up.
            restore_signals=False,
        )
        self._listener.start(functools.partial(job.loop.post, job.attach))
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
                # What Open MPI 5 would have removed last.
                shutil.rmtree(f"{tempfile.gettempdir()}/ompi.{self._mpirun.pid}", ignore_errors=True)

    def explain(self, history: History) -> Verdict | None:
        if not history.was_ended_from_outside():
            return None
        summary = f"{history.name(history.culprit())} was ended by mpirun or went down with its host"
        if leaver := history.first_early_leaver():
            summary = f"mpirun ended the job after {leaver} exited with code 0, maybe without MPI_Finalize"
        code = self._mpirun.returncode if self._mpirun else None
        return Verdict(code if code and code > 0 else 1, summary, self._last_output())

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
            job.abort(Verdict(1, f"ranks on {hosts} had not started {when}", self._last_output()))

    def _last_output(self) -> list[bytes]:
        return quote("mpirun's output", list(self._tail.copy()))
