"""pytest's side of a cluster on two test hosts, which the tests of a module share."""

from __future__ import annotations

import contextlib
import functools
import inspect
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from support import mpi, processes
from support.job import with_parameters

START_SECONDS = 420
CALL_SECONDS = 300


class Cluster:
    """Starts at the first call, and again after a call that has failed or has powered a host off."""

    def __init__(self, kind):
        self._kind = kind
        self._hosts = None
        self._driver = None

    def run(self, function, arguments):
        """Call `function(**arguments)` on the driver. The output of the whole cluster becomes the test's."""
        try:
            if self._hosts is None:
                self._start()
            self._driver.send((processes.pack(function, **arguments), CALL_SECONDS))
            self._await_success(CALL_SECONDS + 10)
        except BaseException:
            self.stop()
            raise
        self._show_output()

    def stop(self):
        if self._hosts is None:
            return
        if self._driver:
            self._driver.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._hosts.wait(10)
        processes.end(self._hosts)
        self._show_output()
        self._output.close()
        self._folder.cleanup()
        self._hosts = self._driver = None

    def _start(self):
        library = mpi.prefix("mpich") / "lib" / "libmpi.so.12"
        self._folder = tempfile.TemporaryDirectory(prefix="hvdcpp-")
        address, log = Path(self._folder.name, "socket"), Path(self._folder.name, "log")
        command = [mpi.WITH_HOSTS, "2", "--", sys.executable, "-m", "clusters.driver", self._kind, address]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen()
            variables = {"HVDCPP_MPI_LIBRARY": str(library), "PYTHONUNBUFFERED": "1"}
            self._hosts = processes.start(list(map(str, command)), log, variables)
            self._output = log.open(errors="replace")
            while not wait([listener], timeout=0.1):
                assert self._hosts.poll() is None, "the test hosts did not start"
            self._driver = Connection(listener.accept()[0].detach())
        self._await_success(START_SECONDS)

    def _await_success(self, seconds):
        try:
            failure = self._driver.recv() if self._driver.poll(seconds) else f"no answer in {seconds} s"
        except EOFError:
            failure = "the driver has died, or has run out of time"
        if failure:
            pytest.fail(failure, pytrace=False)

    def _show_output(self):
        sys.stdout.write(self._output.read())


def on_driver(body):
    """Make a test whose body runs on the driver of the `cluster` fixture. Its parameters must pickle."""

    @functools.wraps(body)
    def test(cluster, **arguments):
        cluster.run(body, arguments)
        if "powered_off" in body.__name__:
            cluster.stop()

    return with_parameters(test, ["cluster", *inspect.signature(body).parameters])
