"""Ranks that stay up between tests, because importing torch takes longer than most tests do."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import pytest

from support import gpus, processes
from support.devices import KIND
from support.setups import Setup

_START_SECONDS = 120
# tools/test-gpu has only minutes in all.
_CALL_SECONDS = 45 if gpus.IDS and KIND == "cuda" else 90
_STACK_DUMP_SECONDS = 1
_SECONDS_AFTER_FAILURE = 5


class Job:
    """Starts its ranks at the first call, and again after a call in which they hung or died."""

    def __init__(self, setup: Setup, worker: str = "support.worker") -> None:
        self.setup = setup
        self._worker = worker
        # A socket with a path can be reached from other network namespaces; the path must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="hvdcpp-")
        self._address = Path(self._folder.name, "socket")
        self._log = Path(self._folder.name, "log")
        self._log_shown = 0
        self._launcher: subprocess.Popen | None = None
        self._ranks: dict[Connection, int] = {}
        self._start_failed = False

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._stop(patience=10)
        self._folder.cleanup()

    def run(
        self,
        function: Callable[..., object],
        arguments: Mapping[str, object] | None = None,
        environment: Mapping[str, str] | None = None,
        time_limit: int = _CALL_SECONDS,
    ) -> list:
        """Call `function(**arguments)` on every rank and return the results in rank order.

        The runtime is initialised for this call alone, with `environment` set. Under tools/test-gpu it
        serves the next call too, if that has the same `environment`.
        """
        request = (processes.pack(function, **(arguments or {})), dict(environment or {}), time_limit)
        results: dict[int, object] = {}
        failures = []
        try:
            if self._launcher is None or self._launcher.poll() is not None:
                self._start()
            for connection in self._ranks:
                connection.send(request)
            failures = self._collect(results, time_limit)
        finally:
            # After some errors, CUDA fails every later call of the process.
            if len(results) < self.setup.ranks or (failures and gpus.IDS):
                self._stop()
        if failures:
            self._fail("\n".join(failures))
        sys.stdout.write(self._new_output())
        return [results[rank] for rank in range(self.setup.ranks)]

    def _start(self) -> None:
        if self._start_failed:
            pytest.fail(f"{self.setup} did not start; the first test that needed it says why", pytrace=False)
        self._start_failed = True
        self._stop()
        self._address.unlink(missing_ok=True)
        self._log_shown = 0
        command = [*self.setup.launcher, sys.executable, "-m", self._worker, str(self._address)]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen()
            self._launcher = processes.start(command, self._log, self.setup.environment)
            deadline = time.monotonic() + _START_SECONDS
            while len(self._ranks) < self.setup.ranks:
                if wait([listener], timeout=0.1):
                    connection = Connection(listener.accept()[0].detach())
                    self._ranks[connection] = connection.recv()
                elif self._launcher.poll() is not None or time.monotonic() > deadline:
                    self._fail(f"the job did not start: {' '.join(command)}")
        if sorted(self._ranks.values()) != list(range(self.setup.ranks)):
            self._fail(f"the workers took the ranks {sorted(self._ranks.values())}")
        self._start_failed = False

    def _collect(self, results: dict[int, object], time_limit: int) -> list[str]:
        """Fill `results` by rank, and return the failures in the order of arrival: the cause comes first."""
        failures = []
        running = dict(self._ranks)
        deadline = time.monotonic() + time_limit + _STACK_DUMP_SECONDS
        while running and (ready := wait(list(running), timeout=max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = running[connection]
                try:
                    event, payload = connection.recv()
                except (EOFError, ConnectionError):
                    event, payload = "died", "Its connection closed."
                if event == "finished":
                    results[rank] = pickle.loads(payload)
                else:
                    failures.append(f"--- rank {rank} {event} ---\n{payload}")
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
                if event != "failed":
                    del running[connection]
        return failures + [f"--- rank {rank} did not finish in time ---" for rank in sorted(running.values())]

    def _stop(self, patience: float = 0) -> None:
        for connection in self._ranks:
            connection.close()
        self._ranks = {}
        if self._launcher is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.wait(timeout=patience)
            processes.end(self._launcher)
            self._launcher = None

    def _new_output(self) -> str:
        output = self._log.read_bytes()[self._log_shown :]
        self._log_shown += len(output)
        return output.decode(errors="replace")

    def _fail(self, reason: str) -> NoReturn:
        pytest.fail(f"{reason}\n--- output of {self.setup} ---\n{self._new_output()}", pytrace=False)


def with_log(call: Callable[..., object], **arguments: object) -> tuple[object, str]:
    """On a rank, the result of a call and what it has written to stderr.

    The job's own output will not do, since the launcher may pass a line on during a later test.
    """
    stderr = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            result = call(**arguments)
            sys.stderr.flush()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        return result, log.read()


def on_ranks(body: Callable[..., None]) -> Callable[..., None]:
    """Make a test whose body runs on every rank of the `job` fixture. Its parameters must pickle."""

    @functools.wraps(body)
    def test(job: Job, environment: Mapping[str, str], **arguments: object) -> None:
        job.run(body, arguments, environment)

    return with_parameters(test, ["job", "environment", *inspect.signature(body).parameters])


def with_parameters(test: Callable[..., None], names: list[str]) -> Callable[..., None]:
    """Tell pytest which fixtures and parameters `test` takes."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    test.__signature__ = inspect.Signature(parameters)
    return test
