"""Runs hvdrun as a child of the driver, and a Spark job whose tasks offer it their slots."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Callable, TextIO

import pyspark

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.call.caller import child_hvdrun, copy_output, results_of
from hvdcpp._launcher.call.exchange import Exchange
from hvdcpp._launcher.call.server import Invitation, listen
from hvdcpp._launcher.call.task import offer_slot
from hvdcpp._launcher.call.task_supervisor import Request
from hvdcpp.spark.task import _GPUS_VARIABLE

# Spark logs a warning for each task that it cancels, so tasks get a moment to return by themselves.
_RETURN_SECONDS = 2.0
_LINGER_SECONDS = 1.0
_CANCEL_SECONDS = 0.5
_CANCEL_TRIES = 60


def call_in_tasks(
    context: pyspark.SparkContext, call: bytes, request: Request, stdout: TextIO, stderr: TextIO
) -> list[Any]:
    """`call` is a pickled function with its args and kwargs. Returns its results in rank order."""
    spans_hosts = str(context.master).partition("[")[0] != "local"
    with contextlib.ExitStack() as cleanup:
        # The driver's search path means nothing on other hosts.
        exchange = cleanup.enter_context(contextlib.closing(Exchange([pickle.dumps([]), call], spans_hosts)))
        listener, invitation = listen(spans_hosts)
        tasks = _Tasks(context, invitation, request)
        cleanup.callback(tasks.end)
        with listener, tempfile.TemporaryFile("w+") as file:
            variables = request.variables | exchange.variables()
            json.dump(request._replace(secret=invitation.secret, variables=variables), file)
            file.seek(0)
            fds = file.fileno(), listener.fileno()
            command = helper_command("call.task_supervisor", *map(str, (os.getpid(), *fds)))
            hvdrun = cleanup.enter_context(child_hvdrun(command, {}, fds))
        tasks.start(on_failure=functools.partial(hvdrun.send_signal, signal.SIGINT))
        last_words = copy_output(hvdrun, stdout, stderr)
        exit_code, error = hvdrun.wait(), tasks.error
        if exit_code == 0:
            tasks.await_return()
    if error and exit_code in (-signal.SIGINT, 128 + signal.SIGINT):
        raise RuntimeError(f"run: the Spark job has failed: {error}") from error
    return results_of(exchange, exit_code, last_words)


class _Tasks:
    """The Spark job. A thread waits for it, in a job group of its own."""

    def __init__(self, context: pyspark.SparkContext, invitation: Invitation, request: Request) -> None:
        self.error: Exception | None = None
        self._context = context
        self._invitation = invitation
        self._count = request.max_size
        self._may_have_waiting_tasks = request.max_size > request.min_size
        self._group = f"hvdcpp.spark.run.{os.urandom(4).hex()}"
        self._thread: pyspark.InheritableThread | None = None

    def start(self, on_failure: Callable[[], None]) -> None:
        self._thread = pyspark.InheritableThread(functools.partial(self._run, on_failure), daemon=True)
        self._thread.start()

    def await_return(self) -> None:
        if self._thread and not self._may_have_waiting_tasks:
            self._thread.join(_RETURN_SECONDS)

    def end(self) -> None:
        for _ in range(_CANCEL_TRIES):  # Cancelling does nothing until the thread has submitted the job.
            if not (self._thread and self._thread.is_alive()):
                return
            with contextlib.suppress(Exception):  # The context may have been stopped.
                self._context.cancelJobGroup(self._group)
            self._thread.join(_CANCEL_SECONDS)

    def _run(self, on_failure: Callable[[], None]) -> None:
        try:
            self._context.setJobGroup(self._group, "hvdcpp.spark.run", interruptOnCancel=True)
            slots = self._context.parallelize(range(self._count), self._count)
            slots.mapPartitions(
                functools.partial(_task, self._invitation, self._may_have_waiting_tasks)
            ).collect()
        except Exception as error:
            self.error = error
            on_failure()


def _task(invitation: Invitation, lingers: bool, _partition: object) -> Iterator[None]:
    task = pyspark.TaskContext.get()
    gpus = task.resources().get("gpu") if task else None
    offer_slot(invitation, {_GPUS_VARIABLE: ",".join(gpus.addresses)} if gpus else {})
    if lingers:  # Until the Spark job is cancelled, a waiting task would take this slot and find no hvdrun.
        time.sleep(_LINGER_SECONDS)
    return iter(())
